"""Launch the kernels of each step, for a tape to record. Importing a module here fills `LOWERINGS`."""

from . import arrays, blocks, convolutions, host_calls, products, scans
from .machine import Hooks, Machine

__all__ = ["Hooks", "Machine", "arrays", "blocks", "convolutions", "host_calls", "products", "scans"]
