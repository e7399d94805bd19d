"""Every optimizer and schedule against PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
from support.reference import Twin, tensor
from test_optimizers import OPTIMIZERS, X, Y, fit, new_cost
from torch.optim import lr_scheduler

import distnet as dn


class Written(torch.optim.Optimizer):
    """A rule that PyTorch lacks, from its equations."""

    def __init__(self, rule, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for w in self.param_groups[0]["params"]:
            w -= self.param_groups[0]["lr"] * self.rule(w, w.grad, self.state[w])


def moving_average(w, g, state, dampening=0.9, nesterov=False):
    state["u"] = 0.9 * state.get("u", 0) + (1 - dampening) * g
    return 0.9 * state["u"] + (1 - dampening) * g if nesterov else state["u"]


def lamb(w, g, state):
    """Algorithm 2 of You et al., "Large Batch Optimization for Deep Learning"."""
    t = state["t"] = state.get("t", 0) + 1
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g * g
    r = state["m"] / (1 - 0.9**t) / ((state["v"] / (1 - 0.999**t)).sqrt() + 1e-8) + 0.01 * w
    return r * (w.norm() / r.norm() if w.any() else 1)


def adamw_without_decay_of_biases(parameters, lr):
    groups = [{"params": [w], "weight_decay": 0.3 * (w.ndim > 1)} for w in parameters]
    return torch.optim.AdamW(groups, lr)


PEERS = {
    "SGD": torch.optim.SGD,
    "PyTorch's momentum": partial(torch.optim.SGD, momentum=0.9),
    "PyTorch's Nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "momentum": partial(Written, moving_average),
    "dampened Nesterov": partial(Written, partial(moving_average, dampening=0.3, nesterov=True)),
    "RMSprop": torch.optim.RMSprop,
    "tuned RMSprop": partial(torch.optim.RMSprop, alpha=0.8, eps=0.1),
    "Adam": torch.optim.Adam,
    "tuned Adam": partial(torch.optim.Adam, betas=(0.5, 0.8), eps=0.1),
    "AdamW": torch.optim.AdamW,
    "AdamW of weights alone": adamw_without_decay_of_biases,
    "LAMB": partial(Written, lamb),
    "own": torch.optim.Adagrad,
    "own from Adam": torch.optim.Adam,
}


def pytorch_steps(twin, optimizer, epochs, clip_norm=None, scheduler=None):
    for start in [*range(0, 23, 5)] * epochs:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(twin(tensor(X[start : start + 5])), tensor(Y[start : start + 5])).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(twin.parameters.values(), clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("clip_norm", [None, 2.0])
@pytest.mark.parametrize("way", ["fit", "Trainer", "update", "float32"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fifty_steps_agree_with_pytorch(name, way, clip_norm):
    build, peer = OPTIMIZERS[name], PEERS[name]
    cost, optimizer = new_cost(np.float32 if way == "float32" else np.float64), build(0.02, clip_norm=clip_norm)
    twin, trainer = Twin(cost.estimator), dn.Trainer(cost, optimizer)
    pytorch_steps(twin, peer(list(twin.parameters.values()), 0.02), 10, clip_norm)
    if way in ("fit", "float32"):
        fit(cost, optimizer, epochs=10, shuffle=False)
    for start in [*range(0, 23, 5)] * 10 * (way in ("Trainer", "update")):
        batch = X[start : start + 5], Y[start : start + 5]
        trainer.step(*batch) if way == "Trainer" else cost.update(cost.gradients(*batch), optimizer)
    assert optimizer.step == 50
    twin.assert_matches(1e-3 if way == "float32" else 1e-9)


def test_adam_with_a_divided_rate_and_epsilon_steps_as_on_summed_gradients():
    cost, size = new_cost(), len(X)
    twin = Twin(cost.estimator)
    peer = torch.optim.Adam(twin.parameters.values(), 0.5 / size)
    for _ in range(5):
        peer.zero_grad()
        (twin(tensor(X)) - tensor(Y)).square().mean(1).sum().backward()
        peer.step()
    fit(cost, dn.Adam(0.5 / size, epsilon=1e-8 / size), batch_size=size, epochs=5)
    twin.assert_matches(1e-12)


def test_clipping_comes_before_the_regularizers():
    cost = dn.Cost(new_cost().estimator, dn.MSE(), {"*": dn.L2(0.5)})
    twin = Twin(cost.estimator)
    pytorch_steps(twin, torch.optim.SGD(twin.parameters.values(), 0.1, weight_decay=0.5), 2, clip_norm=0.1)
    fit(cost, dn.SGD(0.1, clip_norm=0.1), epochs=2, shuffle=False, micro_batch_size=2)
    twin.assert_matches()


def warm_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 1 / 4, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 11)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (dn.CosineDecay(0.1, 15, final=0.01), partial(lr_scheduler.CosineAnnealingLR, T_max=15, eta_min=0.01)),
        (dn.StepDecay(0.1, 4, factor=0.5), partial(lr_scheduler.StepLR, step_size=4, gamma=0.5)),
        (dn.Warmup(0.1, 4), partial(lr_scheduler.LinearLR, start_factor=1 / 4, total_iters=3)),
        (dn.Warmup(dn.CosineDecay(0.1, 11), 4), warm_cosine),
        (lambda step: 0.1 * 0.9**step, partial(lr_scheduler.ExponentialLR, gamma=0.9)),
    ],
)
def test_schedules_agree_with_pytorch(schedule, peer):
    cost = new_cost()
    twin = Twin(cost.estimator)
    optimizer = torch.optim.SGD(twin.parameters.values(), 0.1)
    pytorch_steps(twin, optimizer, 3, scheduler=peer(optimizer))
    fit(cost, dn.SGD(schedule), epochs=3, shuffle=False)
    twin.assert_matches()
