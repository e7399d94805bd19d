"""Arrays as bfloat16, held in `uint16`, for a slow network."""

from typing import Any

import numpy as np

from .precision import round_to_bfloat16
from .runtime.launch import Kernel
from .runtime.tape import launch
from .runtime.tracing import Pointer, Value, share
from .vectors import chunks, lanes, load, store, where


def _widened(halves: Value) -> Value:
    return (halves.astype(np.uint32) << 16).view(np.float32)


@Kernel
def _compress(task: Any, x: Pointer, residual: Pointer, out: Pointer, size: Value) -> None:
    for at, count in chunks(*share(task, size, 64), lanes(x)):
        wanted = load(x, at, count) + load(residual, at, count)
        halves = (round_to_bfloat16(wanted.astype(np.float32)) >> 16).astype(np.uint16)
        store(out, at, halves, count)
        lost = wanted - _widened(halves)
        store(residual, at, where(lost == lost, lost, 0), count)


@Kernel
def _expand(task: Any, halves: Pointer, out: Pointer, size: Value) -> None:
    for at, count in chunks(*share(task, size, 64), lanes(out)):
        store(out, at, _widened(load(halves, at, count, width=lanes(out))), count)


def compress(x: np.ndarray, residual: np.ndarray, out: np.ndarray) -> None:
    """Round `x + residual`, and keep in `residual` what the rounding lost."""
    launch(_compress, x, residual, out, x.size, work=x.size // 2)


def expand(halves: np.ndarray, out: np.ndarray) -> None:
    launch(_expand, halves, out, out.size, work=out.size // 4)
