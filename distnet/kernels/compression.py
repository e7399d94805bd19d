"""Arrays as bfloat16, held in `uint16`, for a slow network."""

from typing import Any

import numpy as np

from .precision import round_to_bfloat16
from .runtime.launch import NumbaKernel
from .runtime.processor import lanes_of
from .runtime.tape import launch
from .runtime.threads import share
from .runtime.tracing import traced
from .vectors import lanes, load, store, where


@traced
def _narrow(x: Any) -> Any:
    return (round_to_bfloat16(x.astype(np.float32)) >> 16).astype(np.uint16)


@traced
def _widen(like: Any, halves: Any, at: Any, count: Any) -> Any:
    return (
        (load(halves, at, count, width=lanes_of(like.dtype)).astype(np.uint32) << 16)
        .view(np.float32)
        .astype(like.dtype)
    )


@NumbaKernel
def _compress(task: Any, x: Any, residual: Any, out: Any, size: int) -> None:
    start, stop = share(task, size, 64)
    for at in range(start, stop, lanes(x)):
        wanted = load(x, at, stop - at) + load(residual, at, stop - at)
        store(out, at, _narrow(wanted), stop - at)
        lost = wanted - _widen(x, out, at, stop - at)
        store(residual, at, where(lost == lost, lost, 0), stop - at)


@NumbaKernel
def _expand(task: Any, halves: Any, out: Any, size: int) -> None:
    start, stop = share(task, size, 64)
    for at in range(start, stop, lanes(out)):
        store(out, at, _widen(out, halves, at, stop - at), stop - at)


def compress(x: np.ndarray, residual: np.ndarray, out: np.ndarray) -> None:
    """Round `x + residual`, and keep in `residual` what the rounding lost."""
    launch(_compress, x, residual, out, x.size, work=x.size // 2)


def expand(halves: np.ndarray, out: np.ndarray) -> None:
    launch(_expand, halves, out, out.size, work=out.size // 4)
