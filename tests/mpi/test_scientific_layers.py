"""The layers for sequences, fields and graphs give one process's results, on batches that leave ranks without rows."""

import numpy as np
import pytest
from mpi4py import MPI
from support.problems import arrays_of, assert_close, fit, network
from support.scientific_layers import CASES, case, mask, noise, trainable

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)
WITH_DROPOUT = {"dropout by blocks": case(dn.TransformerBlock, 4, 2, 6, dropout=0.3, on=(noise(131, 4), mask(131)))}


def results(model, x, y, loss, comm):
    history = fit(model, (x, y), loss=loss, optimizer=dn.SGD(0.05), batch_size=2, epochs=1, comm=comm)
    return arrays_of(model) | {"loss": np.array(history["loss"])}


@pytest.mark.parametrize("name", CASES | WITH_DROPOUT)
def test_layer(name):
    def trained(comm):
        return results(*trainable((CASES | WITH_DROPOUT)[name], rows=4), dn.MSE(), comm)

    assert_close(trained(None), trained(MPI.COMM_SELF))


def test_ignored_labels_count_by_the_global_batch():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(6, 5, 4)), random.integers(-1, 3, (6, 5))
    y[1:4] = -1
    loss = dn.CrossEntropy(ignored_label=-1)
    assert_close(*(results(network(dn.Dense(4, 3)), x, y, loss, comm) for comm in (None, MPI.COMM_SELF)))
