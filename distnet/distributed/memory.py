"""Memory that the ranks of a node share.

It is an anonymous file, so it has no name to leave behind when a job is killed, does not depend on
the size of /dev/shm, and is freed with the last array that views it. No rank waits to release it.
"""

import ctypes
import mmap
import os
import secrets
import sys

import numpy as np

from ..kernels.runtime.workspace import aligned_zeros
from .communicator import Communicator

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class NodeMapping(mmap.mmap):
    """Unlike the map of a file, it never waits for a disk."""


def anonymous_file(name: str) -> int:
    """The C library's call, because Pythons built for old systems, as conda's and uv's are, lack `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _create(size: int, name: str, reserve: bool) -> int:
    descriptor = anonymous_file(name)
    try:
        os.ftruncate(descriptor, size)
        if reserve:
            os.posix_fallocate(descriptor, 0, size)  # fail now, and not with SIGBUS at the first write
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _open(path: str, name: str) -> int:
    if name not in os.readlink(path):  # in another PID namespace the path names a stranger's file
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDWR)


def shared_bytes(communicator: Communicator, size: int, reserve: bool = True) -> np.ndarray | None:
    """Zeros that each node's ranks share, or `None` on every rank if some node cannot have them."""
    node, memory, descriptor, where = communicator.node, None, None, None
    if node.size > 1 and node.rank == 0 and sys.platform == "linux":
        name = f"distnet-{secrets.token_hex(8)}"
        try:
            descriptor = _create(max(1, size), name, reserve)
            where = f"/proc/{os.getpid()}/fd/{descriptor}", name
        except OSError:
            pass
    try:
        if where := node.share(where):
            descriptor = descriptor if descriptor is not None else _open(*where)
            memory = np.frombuffer(NodeMapping(descriptor, max(1, size)), np.uint8)[:size]
    except OSError:
        pass
    failures = np.array([node.size > 1 and memory is None], np.int64)
    communicator.sum_in_place(failures)
    if descriptor is not None:
        os.close(descriptor)
    if failures[0]:
        return None
    return memory if node.size > 1 else aligned_zeros((size,), np.uint8)
