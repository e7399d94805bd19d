"""Compiled loops over plain arrays: the only place that knows about vectors, tiles and threads."""
