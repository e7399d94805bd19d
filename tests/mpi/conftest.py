import errno
import os

import pytest


@pytest.fixture(params=["shared memory", "allreduce", "fallback"])
def strategy(request, monkeypatch):
    """The value for `strategy=`. For the fallback, the system refuses to give shared memory."""

    def refuse(*_arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if request.param == "fallback":
        monkeypatch.setattr("distnet.distributed.memory.anonymous_file", refuse)
    return "allreduce" if request.param == "allreduce" else "auto"
