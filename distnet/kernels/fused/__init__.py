"""One loop for a whole formula of elementwise functions and reductions."""

from .formula import Formula, Term
from .operations import has_code
from .run import run_formula

__all__ = ["Formula", "Term", "has_code", "run_formula"]
