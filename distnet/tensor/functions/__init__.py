"""NumPy's functions in terms of primitives, or of each other. Importing a module here fills the tables."""

from . import basics

__all__ = ["basics"]
