"""Run a block on a given number of distnet's threads."""

from contextlib import contextmanager

import distnet as dn
from distnet.kernels.runtime.threads import set_thread_count, thread_count


@contextmanager
def threads(count):
    dn.world()  # which sizes the team once, and must not do so later
    before = thread_count()
    set_thread_count(count)
    try:
        yield
    finally:
        set_thread_count(before)
