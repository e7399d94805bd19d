"""Run a block on a given number of distnet's threads."""

from contextlib import contextmanager
from unittest import mock

import distnet as dn
from distnet.kernels.runtime import tape
from distnet.kernels.runtime.threads import set_thread_count, thread_count


@contextmanager
def threads(count):
    dn.world()  # which sizes the team once, and must not do so later
    before = thread_count()
    set_thread_count(count)
    try:
        with mock.patch.object(tape, "_WORK_PER_THREAD", 50):  # so that small arrays are shared out too
            yield
    finally:
        set_thread_count(before)
