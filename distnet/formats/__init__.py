"""Files: models, checkpoints and exports. Reading one never runs code from it."""
