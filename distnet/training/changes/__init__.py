"""Find what callbacks changed in all that a run reads, and do the same on other ranks and in a resumed run."""

from .record import Record
from .version_1 import apply_version_1_changes

__all__ = ["Record", "apply_version_1_changes"]
