"""Real jobs against PyTorch. tests/jobs/test_exactness.py compares more rank counts with each other."""

import numpy as np
import pytest
import torch
from jobs.test_exactness import SCRIPT, STEPS, STRATEGIES
from support.launching import run
from support.problems import BATCH, ROWS, assert_close, perceptron, table


def with_pytorch(name):
    weights = {key: torch.tensor(array, requires_grad=True) for key, array in perceptron().parameters.items()}
    groups = [{"params": [array], "weight_decay": 0.01 * key.endswith("weight")} for key, array in weights.items()]
    optimizer = torch.optim.Adam(groups, 0.01) if name == "adam" else torch.optim.SGD(groups, 0.05, momentum=0.9)
    x, y = map(torch.tensor, table())
    starts = range(0, ROWS, BATCH)
    for step in range(STEPS):
        rows = slice(start := starts[step % len(starts)], start + BATCH)
        hidden = torch.tanh(x[rows] @ weights["0.weight"] + weights["0.bias"])
        hidden = torch.relu(hidden @ weights["2.weight"] + weights["2.bias"])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(hidden @ weights["4.weight"] + weights["4.bias"], y[rows]).backward()
        optimizer.step()
    return {key: array.detach().numpy() for key, array in weights.items()}


@pytest.mark.parametrize("ranks", [1, 3])
def test_fifty_steps_agree_with_pytorch(ranks, tmp_path):
    run(SCRIPT, ranks, tmp_path)
    for optimizer in ("adam", "sgd"):
        for strategy in STRATEGIES:
            assert_close(dict(np.load(tmp_path / f"{optimizer} {strategy}.npz")), with_pytorch(optimizer))
