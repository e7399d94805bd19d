"""Running a model or a cost over many rows, outside training."""
