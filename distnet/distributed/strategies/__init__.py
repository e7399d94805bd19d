"""The ways to combine gradients. `Allreduce` is the reference, and the exact ones must match it."""

from ...core.flat import Layout
from ..communicator import Communicator
from .allreduce import Allreduce
from .local_sgd import LocalSGD
from .node import Window
from .shared_memory import SharedMemory
from .strategy import Options, Strategy
from .two_level import TwoLevel


def choose(communicator: Communicator, layout: Layout, options: Options) -> Strategy:
    """The choice follows from the ranks' places and the options, and never from a timing."""
    on_one_node = len(communicator.node_sizes) == 1
    if communicator.size > 1 and options.sync_every:
        return LocalSGD(communicator, layout, options)
    is_plain = communicator.size == 1 or options.strategy == "allreduce" or (options.compression and on_one_node)
    window = None if is_plain else Window.open(communicator, layout)
    if window is None:
        return Allreduce(communicator, layout, options)
    return (SharedMemory if on_one_node else TwoLevel)(communicator, layout, options, window)
