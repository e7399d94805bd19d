import errno
import os

import pytest

from distnet.training.replica.replica import Replica


@pytest.fixture(params=["shared memory", "allreduce"])
def strategy(request, monkeypatch):
    """The value for `strategy=`. A test may also ask for "fallback", where the system gives no shared memory."""

    def refuse(*_arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if request.param == "fallback":
        monkeypatch.setattr("distnet.distributed.memory.anonymous_file", refuse)
    return "allreduce" if request.param == "allreduce" else "auto"


@pytest.fixture(autouse=True)
def repairs(monkeypatch):
    """`fit` puts replicas right that have drifted apart, which would hide the very fault that these tests look for."""
    steps, repair = [], Replica.repair
    monkeypatch.setattr(Replica, "repair", lambda self: (steps.append(self.optimizer.step), repair(self)))
    yield steps
    assert not steps, "the replicas were not identical"
