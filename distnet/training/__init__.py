"""The training loop, evaluation, callbacks and checkpoints."""
