"""Time calls of distnet and of a peer in turns, in one process."""

import os
import sys
import time
from collections.abc import Callable
from statistics import median

from .running import PEER_ENVIRONMENT

_TURNS, _TURN_SECONDS = 7, 0.03


def restart_with_peer_environment() -> None:
    """The allocator reads its settings when the process starts."""
    if not PEER_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | PEER_ENVIRONMENT)


def _settle() -> None:
    """Wait until the other libraries' threads have stopped spinning."""
    used = -1.0
    while -used + (used := time.process_time()) > 0.002:
        time.sleep(0.01)


def _one_turn(call: Callable[[], object]) -> float:
    _settle()
    times, end = [], time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def compare(own: Callable[[], object], *peers: Callable[[], object]) -> str:
    """distnet's time for a call, and how many times as fast that is as each peer's."""
    for call in (own, *peers):
        call()
    turns = [[_one_turn(call) for call in (own, *peers)] for _ in range(_TURNS)]
    own_seconds, *peers_seconds = map(median, zip(*turns, strict=True))
    shown = f"{own_seconds * 1e6:,.0f} µs" if own_seconds < 1e-2 else f"{own_seconds * 1e3:,.0f} ms"
    return ", ".join([shown, *(f"{seconds / own_seconds:.1f}x" for seconds in peers_seconds)])
