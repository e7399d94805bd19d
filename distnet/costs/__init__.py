"""Losses, regularizers, metrics, and the cost that ties them to a model."""
