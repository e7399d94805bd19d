"""Compiled kernels on disk, safe when many ranks on different processors start at once.

A file's name is a digest of all that its code depends on, and its last bytes are a digest of its content.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from . import processor
from .identity import digest_of

_PATIENCE_SECONDS, _NAP_SECONDS = 10, 0.01
_DIGEST_BYTES = hashlib.sha256().digest_size
_addresses: dict[str, int] = {}
_loading = threading.RLock()
# A forked child must not find LLVM in the middle of another thread's work.
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)
# A thread that may be compiling is slow for a reason; the stall watch reads this.
compiling = threading.Event()


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.target_machine())


def folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("DISTNET_CACHE") or Path(user_cache, "distnet")))


class Code:
    """The machine code of a kernel's function for one signature. It has an address once `load` has seen it."""

    def __init__(self, function: Callable[..., None], signature: tuple[Any, ...]) -> None:
        self.function, self.signature, self.address = function, signature, 0
        self.symbol = f"{function.__name__.strip('_<>')}_{digest_of(function, signature)}"


def load(codes: Iterable[Code]) -> None:
    """Give each an address. Ranks that need the same kernels compile different ones, and read each other's."""
    if not (wanted := [code for code in codes if not code.address]):
        return
    with _loading:
        _engine()  # making it is what lets LLVM find the C library's functions, which the compiler checks for
        waiting = {code.symbol: code for code in wanted if code.symbol not in _addresses}
        if missing := [code for code in waiting.values() if not _link_from_disk(code)]:
            compiling.set()
            try:
                _compile_in_turns(missing)
            finally:
                compiling.clear()
    for code in wanted:
        code.address = _addresses[code.symbol]


def _compile_in_turns(codes: list[Code]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while codes:
        left = [code for code in codes if not _obtain(code, is_patient=time.monotonic() < deadline)]
        if len(left) < len(codes):
            deadline = time.monotonic() + _PATIENCE_SECONDS
        else:
            time.sleep(_NAP_SECONDS)
        codes = left


def _obtain(code: Code, is_patient: bool) -> bool:
    """Compile and link, unless another process is at it. The lock saves work; nothing relies on it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(open(folder() / "lock", "a"))
            try:  # one byte of one file stands for each kernel
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(code.symbol[-7:], 16))
            except BlockingIOError:
                if is_patient:
                    return _link_from_disk(code)
        if not _link_from_disk(code):
            from .compiler import compile_kernel

            content = compile_kernel(code.function, code.signature, code.symbol)
            _write(code, content)
            _link(code, content)
    return True


def _link(code: Code, content: bytes) -> None:
    _engine().add_object_file(llvm.ObjectFileRef.from_data(content))
    _engine().finalize_object()
    _addresses[code.symbol] = _engine().get_function_address(code.symbol)


def _link_from_disk(code: Code) -> bool:
    try:
        stored = (folder() / f"{code.symbol}.o").read_bytes()
    except OSError:
        return False
    content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    if is_whole := hashlib.sha256(content).digest() == digest:
        _link(code, content)
    return is_whole


def _write(code: Code, content: bytes) -> None:
    unfinished = folder() / f"{code.symbol}.{os.urandom(8).hex()}"
    with contextlib.suppress(OSError):  # a read-only or full cache only costs time
        try:
            unfinished.write_bytes(content + hashlib.sha256(content).digest())
            unfinished.replace(unfinished.with_suffix(".o"))
        finally:
            unfinished.unlink(missing_ok=True)
