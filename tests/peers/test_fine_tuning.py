"""L-BFGS, rate factors, late unfreezing and the average of the weights against PyTorch."""

import numpy as np
import pytest
import torch
from support.reference import Twin, assert_close, tensor
from test_optimizers import OPTIMIZERS, X, Y, fit, new_cost
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import distnet as dn


def loss_of(twin, rows=slice(None)):
    return torch.nn.functional.mse_loss(twin(tensor(X[rows])), tensor(Y[rows]))


@pytest.mark.parametrize("way", ["fit", "Trainer"])
@pytest.mark.parametrize(("rate", "history", "decay"), [(1, 50, 0), (1, 4, 0.01), (30, 7, 0.01), (0.002, 7, 0)])
def test_lbfgs_takes_pytorchs_steps(rate, history, decay, way):
    """The large rate makes the line search zoom, and the small one makes it reach out."""
    cost = dn.Cost(new_cost().estimator, dn.MSE(), {"*": dn.L2(decay)})
    twin, optimizer = Twin(cost.estimator), dn.LBFGS(rate, history)
    weights = list(twin.parameters.values())
    peer = torch.optim.LBFGS(weights, rate, 25, 1000, history_size=history, line_search_fn="strong_wolfe")

    def closure():
        peer.zero_grad()
        (loss := loss_of(twin) + decay / 2 * sum(w.square().sum() for w in weights)).backward()
        return loss

    peer.step(closure)
    if way == "fit":
        fit(cost, optimizer, batch_size=len(X), epochs=25, micro_batch_size=10)
    else:
        with dn.Trainer(cost, optimizer) as trainer:
            for _ in range(25):
                trainer.step(X, Y)
    twin.assert_matches(1e-8)


@pytest.mark.parametrize("way", ["fit", "Trainer", "update"])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "own from Adam", "RMSprop"])
def test_rate_factors_and_freezing_agree_with_parameter_groups(name, way):
    cost, frozen_by_epoch = new_cost(), ["0.*", None, "2.bias", None]
    optimizer = OPTIMIZERS[name](dn.StepDecay(0.02, 7, 0.5), rate_factors={"0.*": 0.1, "*.bias": 3})
    twin, trainer = Twin(cost.estimator), dn.Trainer(cost, optimizer)
    factors = {"0.weight": 0.1, "0.bias": 3, "2.weight": 1, "2.bias": 3}
    groups = [{"params": [twin.parameters[key]], "lr": 0.02 * factor} for key, factor in factors.items()]
    peer = getattr(torch.optim, name.split()[-1])(groups)
    scheduler = torch.optim.lr_scheduler.StepLR(peer, 7, 0.5)
    for frozen in frozen_by_epoch:
        cost.estimator.unfreeze()
        if frozen:
            cost.estimator.freeze(frozen)
        if way == "fit":
            fit(cost, optimizer, shuffle=False)
        for rows in (slice(start, start + 5) for start in range(0, 23, 5)):
            peer.zero_grad()
            loss_of(twin, rows).backward()
            for key in cost.estimator.frozen:
                twin.parameters[key].grad = None
            peer.step()
            scheduler.step()
            if way == "Trainer":
                trainer.step(X[rows], Y[rows])
            elif way == "update":
                cost.update(cost.gradients(X[rows], Y[rows]), optimizer)
    twin.assert_matches(1e-9)


def test_the_average_is_pytorchs():
    cost = new_cost()
    twin = Twin(cost.estimator)
    holder = torch.nn.ParameterList(twin.parameters.values())  # it shares their memory
    peer, averaged = (
        torch.optim.Adam(twin.parameters.values(), 0.02),
        AveragedModel(holder, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
    )
    for start in [*range(0, 23, 5)] * 4:
        peer.zero_grad()
        loss_of(twin, slice(start, start + 5)).backward()
        peer.step()
        averaged.update_parameters(holder)
    fit(cost, dn.Adam(0.02, average=0.9), epochs=4, shuffle=False, validation_data=(X, Y))
    for name, expected in zip(twin.parameters, averaged.parameters(), strict=True):
        assert_close(cost.estimator.parameters[name], expected)
        assert not np.allclose(expected.detach(), twin.parameters[name].detach())
