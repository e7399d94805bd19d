"""Workspaces for callers that bring none: static memory, of which each thread keeps returning to the same part.

The system backs only those pages with memory that are touched.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from ...kernels.runtime.atomics import claim, read_shared, write_shared
from ...kernels.runtime.processor import LINE_BYTES
from ...kernels.runtime.tracing import INDEX, Pointer, Value, Variable, call, otherwise, repeat_while, when
from .functions import WORD, word_of

_MOST_WORKSPACES, _MOST_BYTES = 256, 1 << 27  # a program's static memory must stay under 2 GiB
_SCATTER = 0x5851F42D4C957F2D


def static_words(module: ir.Module, name: str, count: int) -> Pointer:
    """Zeros, to begin with."""
    if name not in module.globals:
        array = ir.GlobalVariable(module, ir.ArrayType(WORD, count), name)
        array.initializer, array.align = array.value_type(None), LINE_BYTES
    return Pointer.at(word_of(module.globals[name]), INDEX)


def pool_size(workspace_bytes: int) -> int:
    """A power of two."""
    return 1 << max(1, min(_MOST_WORKSPACES, _MOST_BYTES // workspace_bytes)).bit_length() - 1


def _home(owners: Pointer, count: int) -> Value:
    """The place that this thread has marked as its own, so that threads rarely meet and their caches stay warm."""
    thread = Value(call("pthread_self", WORD), INDEX)
    place, tries = Variable(thread * _SCATTER >> 32 & count - 1), Variable(0)
    for _ in repeat_while(lambda: (read_shared(owners, place.value) != thread) & (tries.value < count)):
        with when(read_shared(owners, place.value) == 0):
            claim(owners, place.value, 0, thread)
        with otherwise():
            place.value, tries.value = place.value + 1 & count - 1, tries.value + 1
    return place.value


@contextmanager
def borrowed(module: ir.Module, workspace_bytes: int) -> Iterator[Value]:
    """Emits code that holds a workspace for the block, and waits for one if all are in use."""
    count, line = pool_size(workspace_bytes), LINE_BYTES // INDEX.itemsize
    pitch = line + workspace_bytes // INDEX.itemsize  # a line says whether the workspace after it is in use
    pool, home = static_words(module, "pool", count * pitch), _home(static_words(module, "owners", count), count)
    place = Variable(home)
    for _ in repeat_while(lambda: ~claim(pool, place.value * pitch, 0, 1)):
        place.value = place.value + 1 & count - 1
        with when(place.value == home):
            call("sched_yield", ir.IntType(32))
    yield (pool + place.value * pitch + line).address
    write_shared(pool, place.value * pitch, 0)
