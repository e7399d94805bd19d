"""Stopping a run between two steps, saving it, and taking it up again."""
