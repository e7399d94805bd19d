"""This rank's copy of a model in training, and one step of it."""
