"""The parametric-function protocol, and what one pass over a batch needs."""
