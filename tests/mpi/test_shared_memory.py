"""Ranks on one node share memory, on any build of Python."""

import os

import numpy as np
import pytest
from support.problems import fit, perceptron

import distnet as dn
from distnet.distributed.memory import shared_bytes
from distnet.distributed.strategies import SharedMemory


@pytest.fixture(autouse=True)
def python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)


def test_what_one_rank_writes_the_others_read():
    world = dn.world()
    with world.operation("shared_bytes"):
        memory = shared_bytes(world, world.size)
    memory[world.rank] = world.rank + 1
    world.barrier()
    assert np.array_equal(memory, np.arange(world.size) + 1)


def test_training_does_not_fall_back_to_allreduce(monkeypatch):
    exchanges, exchange = [], SharedMemory.exchange

    def counted(self, *arguments):
        exchanges.append(self)
        return exchange(self, *arguments)

    monkeypatch.setattr(SharedMemory, "exchange", counted)
    fit(perceptron(), epochs=None, max_steps=3)
    assert len(exchanges) == 3
