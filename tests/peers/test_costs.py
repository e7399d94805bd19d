"""Every loss and regularizer against PyTorch."""

import numpy as np
import pytest
import torch
from support.reference import Twin, assert_close, tensor
from test_costs import CLASS_WEIGHTS, LOSSES, ROWS, VALUES, NonNegative, Orthogonal, X, dense, fit
from torch.nn import functional as F

import distnet as dn


def plain(function, **options):
    return lambda estimate, target: (function(estimate, target.double(), reduction="none", **options), 1)


def cross_entropy(weights=None, smoothing=0.0):
    weights = tensor(np.array(weights or [1.0] * 4))

    def reference(logits, target):
        losses = F.cross_entropy(logits.movedim(-1, 1), target, weights, reduction="none", label_smoothing=smoothing)
        return losses, target @ weights if target.is_floating_point() else weights[target]

    return reference


def weighted_binary(logits, target):
    smooth = 0.8 * target.double() + 0.1
    losses = F.binary_cross_entropy_with_logits(logits, smooth, pos_weight=torch.tensor(6.0), reduction="none")
    return 0.5 * losses, 0.5 + 2.5 * target.double()


# PyTorch's losses, with what each counts for.
REFERENCES = {
    "MSE": plain(F.mse_loss),
    "MSE of pixels": plain(F.mse_loss),
    "MAE": plain(F.l1_loss),
    "Huber": plain(F.huber_loss, delta=1.5),
    "labels": cross_entropy(),
    "probabilities": cross_entropy(),
    "smoothing": cross_entropy(smoothing=0.2),
    "class weights": cross_entropy(CLASS_WEIGHTS),
    **{f"weighted and smoothed {name}": cross_entropy(CLASS_WEIGHTS, 0.1) for name in ("labels", "rows", "pixels")},
    "binary": plain(F.binary_cross_entropy_with_logits),
    "soft binary": plain(F.binary_cross_entropy_with_logits),
    "weighted binary": weighted_binary,
    "own": lambda estimate, target: ((estimate - target).cosh().log(), 1),
    "own of labels": lambda estimate, y: ((1 - estimate[range(len(y)), y]) ** 2, 1),
}


every_loss = pytest.mark.parametrize(
    ("loss", "x", "y", "reference"), [pytest.param(*case, REFERENCES[name], id=name) for name, case in LOSSES.items()]
)


def weighted_mean(losses, counts, weights=None):
    weights = torch.ones_like(losses) if weights is None else tensor(weights)
    weights = weights.reshape(weights.shape + (1,) * (losses.ndim - weights.ndim)).expand(losses.shape)
    return (losses * weights).sum() / (counts * weights).sum()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@every_loss
def test_cost_and_gradient_for_an_estimate_agree_with_pytorch(loss, x, y, reference, dtype):
    cost = dn.Cost(dense(dtype), loss)
    estimate = cost.estimator.output(x)
    expected = weighted_mean(*reference(inputs := tensor(estimate, requires_grad=True), tensor(y)))
    expected.backward()
    value, gradient = cost.cost_for_estimate(estimate, y), cost.gradient_for_estimate(estimate, y)
    assert type(value) is float
    assert gradient.dtype == dtype
    assert_close(dtype(value), expected)
    assert_close(gradient, inputs.grad)


@pytest.mark.parametrize("weights", [None, np.arange(ROWS) % 3 * 1.5], ids=["plain", "sample weights"])
@every_loss
def test_gradients_evaluate_and_fit_agree_with_pytorch(loss, x, y, reference, weights):
    cost = dn.Cost(dense(), loss)
    twin = Twin(cost.estimator)
    expected = weighted_mean(*reference(twin(tensor(x)), tensor(y)), weights)
    expected.backward()
    for name, gradient in cost.gradients(x, y, sample_weight=weights).items():
        assert_close(gradient, twin.parameters[name].grad)
    for name, gradient in cost.numerical_gradients(x, y, sample_weight=weights).items():
        assert_close(gradient, twin.parameters[name].grad, 1e-7)
    assert dn.evaluate(cost, x, y, sample_weight=weights)["loss"] == pytest.approx(expected.item(), rel=1e-12)
    history = fit(cost, x, y, sample_weight=weights, micro_batch_size=4)
    assert history["loss"] == pytest.approx([expected.item()], rel=1e-12)
    torch.optim.SGD(twin.parameters.values(), 0.5).step()
    twin.assert_matches()


REGULARIZERS = {  # each with its penalty and its projection in PyTorch
    "L2": (dn.L2(0.3), lambda w: 0.15 * w.square().sum(), None),
    "L1": (dn.L1(0.1), lambda w: 0.1 * w.abs().sum(), None),
    "L1 and L2": ([dn.L1(0.1), dn.L2(0.3)], lambda w: 0.1 * w.abs().sum() + 0.15 * w.square().sum(), None),
    "MaxNorm": (dn.MaxNorm(0.9), None, lambda w: w * (0.9 / w.norm(dim=0)).clamp(max=1)),
    "own penalty": (Orthogonal(), lambda w: 0.1 * (w.T @ w - torch.eye(w.shape[1])).square().sum(), None),
    "own constraint": (NonNegative(), None, torch.relu),
}


@pytest.mark.parametrize("way", ["fit", "micro-batches", "update"])
@pytest.mark.parametrize(("regularizer", "penalty", "project"), REGULARIZERS.values(), ids=REGULARIZERS)
def test_regularizers_act_once_a_step_on_the_parameters_that_match(regularizer, penalty, project, way):
    model = dn.Sequential(dn.Dense(3, 5), dn.Tanh(), dn.Dense(5, 4)).astype(np.float64).initialize(0)
    model.parameters["0.weight"][0, 0] = 0
    cost, twin, optimizer = dn.Cost(model, dn.MSE(), {"*.weight": regularizer}), Twin(model), dn.Adam(0.05)
    peer = torch.optim.Adam(twin.parameters.values(), 0.05)
    weights = [twin.parameters["0.weight"], twin.parameters["2.weight"]]
    for _ in range(4):
        peer.zero_grad()
        loss = F.mse_loss(twin(tensor(X)), tensor(VALUES))
        (loss + sum(map(penalty, weights)) if penalty else loss).backward()
        peer.step()
        for weight in weights if project else ():
            weight.data = project(weight.data)
        if way == "update":
            cost.update(cost.gradients(X, VALUES), optimizer)
        else:
            history = fit(cost, X, VALUES, optimizer=optimizer, micro_batch_size=None if way == "fit" else 3)
            assert history["loss"] == pytest.approx([loss.item()])
    twin.assert_matches(1e-9)
