"""Whether the data suits the cost, and whether ranks and runs agree."""
