"""Compiled kernels on disk, safe when many ranks on different processors start at once.

Numba's own cache updates its index without a lock, misses changes in other files and raises where
no folder is writable. Here a file's name is a hash of all that its code depends on.
"""

import contextlib
import fcntl
import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from . import processor
from .identity import digest_of

_LOCK_PATIENCE_SECONDS = 30
_DIGEST_BYTES = hashlib.sha256().digest_size
_engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.target_machine())
_addresses: dict[str, int] = {}
_loading = threading.RLock()
# A thread that may be compiling is slow for a reason; the stall watch reads this.
compiling = threading.Event()


def folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("DISTNET_CACHE") or Path(user_cache, "distnet"))


def address_of(function: Callable[..., None], signature: tuple[Any, ...]) -> int:
    """The machine code of `function` for these argument types, compiled if need be."""
    symbol = f"{function.__name__.strip('_<>')}_{digest_of(function, signature)}"
    with _loading:
        if symbol not in _addresses:
            path = folder() / f"{symbol}.o"
            code = _read(path) or _build(path, function, signature)
            _engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine.finalize_object()
            _addresses[symbol] = _engine.get_function_address(symbol)
        return _addresses[symbol]


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _build(path: Path, function: Callable[..., None], signature: tuple[Any, ...]) -> bytes:
    compiling.set()
    try:
        with _turn_to_compile(path):
            if code := _read(path):
                return code
            if hasattr(function, "numba"):
                from .numba_compiler import compile_kernel
            else:
                from .compiler import compile_kernel

            code = compile_kernel(function, signature, path.stem)
            with contextlib.suppress(OSError):  # a read-only or full cache only costs time
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                    file.write(code + hashlib.sha256(code).digest())
                os.replace(file.name, path)
            return code
    finally:
        compiling.clear()


@contextlib.contextmanager
def _turn_to_compile(path: Path) -> Iterator[None]:
    """Let one process compile while the rest wait. The lock saves work; nothing relies on it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(open(path.parent / "lock", "a"))
            deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
            while time.monotonic() < deadline and not path.exists():
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
        yield
