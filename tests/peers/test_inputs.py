"""PyTorch's tensors as data."""

import numpy as np
import pytest
import torch
from test_inputs import LABELS, X, everything

import distnet as dn


@pytest.mark.parametrize(
    ("loss", "y"), [(dn.CrossEntropy(), LABELS), (dn.MSE(), X[:, :3].copy())], ids=["labels", "MSE"]
)
def test_tensors_give_the_bits_of_arrays_and_are_left_unchanged(loss, y):
    arrays = X, y, LABELS + 1
    tensors = [torch.tensor(array) for array in arrays]
    np.testing.assert_equal(everything(*tensors, loss), everything(*arrays, loss))
    assert all(map(np.array_equal, tensors, arrays, strict=True))
