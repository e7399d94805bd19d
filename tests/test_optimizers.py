"""One table that every optimizer passes, and schedules."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from support.reference import Twin, assert_close, tensor
from torch.optim import lr_scheduler

import distnet as dn

random = np.random.default_rng(0)
X, Y = random.standard_normal((23, 5)), random.standard_normal((23, 2))


class Adagrad(dn.Optimizer):
    state_names = ("squares",)

    def update(self, weights, gradient, state):
        state["squares"] += gradient**2
        weights -= self.learning_rate * gradient / (np.sqrt(state["squares"]) + 1e-10)


class SubclassedAdam(dn.Adam):
    def update(self, weights, gradient, state):
        super().update(weights, gradient, state)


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


OPTIMIZERS = {
    "SGD": (dn.SGD, torch.optim.SGD),
    "PyTorch's momentum": (partial(dn.SGD, momentum=0.9, dampening=0), partial(torch.optim.SGD, momentum=0.9)),
    "PyTorch's Nesterov": (
        partial(dn.SGD, momentum=0.9, dampening=0, nesterov=True),
        partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    ),
    "momentum": (partial(dn.SGD, momentum=0.9), partial(Written, moving_average)),
    "dampened Nesterov": (
        partial(dn.SGD, momentum=0.9, dampening=0.3, nesterov=True),
        partial(Written, partial(moving_average, dampening=0.3, nesterov=True)),
    ),
    "RMSprop": (dn.RMSprop, torch.optim.RMSprop),
    "tuned RMSprop": (partial(dn.RMSprop, decay=0.8, epsilon=0.1), partial(torch.optim.RMSprop, alpha=0.8, eps=0.1)),
    "Adam": (dn.Adam, torch.optim.Adam),
    "tuned Adam": (
        partial(dn.Adam, beta_1=0.5, beta_2=0.8, epsilon=0.1),
        partial(torch.optim.Adam, betas=(0.5, 0.8), eps=0.1),
    ),
    "AdamW": (dn.AdamW, torch.optim.AdamW),
    "AdamW of weights alone": (partial(dn.AdamW, weight_decay=0.3, no_decay="*.bias"), adamw_without_decay_of_biases),
    "LAMB": (dn.LAMB, partial(Written, lamb)),
    "own": (Adagrad, torch.optim.Adagrad),
    "own from Adam": (SubclassedAdam, torch.optim.Adam),
}
every_optimizer = pytest.mark.parametrize(("build", "peer"), OPTIMIZERS.values(), ids=OPTIMIZERS)


def new_cost(dtype=np.float64):
    return dn.Cost(dn.Sequential(dn.Dense(5, 19), dn.Tanh(), dn.Dense(19, 2)).astype(dtype).initialize(0), dn.MSE())


def fit(cost, optimizer, **options):
    return dn.fit(cost, X, Y, **{"optimizer": optimizer, "batch_size": 5, "epochs": 1, "progress": False} | options)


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
@every_optimizer
def test_fifty_steps_agree_with_pytorch(build, peer, way, clip_norm):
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


@every_optimizer
def test_two_calls_of_one_epoch_equal_one_call_of_two(build, peer):
    def new():
        model = dn.Sequential(dn.Dense(5, 19), dn.BatchNorm(19), dn.Dropout(0.3), dn.Dense(19, 2)).initialize(0)
        return dn.Cost(model, dn.MSE()), build(dn.CosineDecay(0.02, 12))

    whole, halves, cut = new(), new(), new()
    assert fit(*whole, epochs=2)["loss"] == fit(*halves)["loss"] + fit(*halves)["loss"]
    fit(*cut, max_steps=3)
    fit(*cut, epochs=None, max_steps=7)
    for cost, optimizer in (halves, cut):
        assert (optimizer.step, optimizer.epoch) == (10, 2)
        assert np.array_equal(cost.estimator.output(X), whole[0].estimator.output(X))


@every_optimizer
def test_an_optimizer_belongs_to_one_model(build, peer):
    optimizer, other = build(0.02), new_cost()
    fit(cost := new_cost(), optimizer)
    fit(dn.Cost(cost.estimator, dn.MAE()), optimizer)
    for call in (lambda: fit(other, optimizer), lambda: other.update(other.gradients(X, Y), optimizer)):
        with pytest.raises(ValueError, match="state of another model"):
            call()


@every_optimizer
def test_a_zero_gradient_on_zero_weights_moves_nothing(build, peer):
    cost = new_cost(np.float32)
    cost.estimator.update({name: array.copy() for name, array in cost.estimator.parameters.items()})
    dn.Trainer(cost, build(0.02, clip_norm=1.0)).step(X, 0 * Y)
    assert not any(array.any() for array in cost.estimator.parameters.values())


def test_defaults_are_the_documented_ones():
    assert repr(dn.SGD()) == "SGD(learning_rate=0.01, momentum=0.0, nesterov=False)"
    assert repr(dn.Adam()) == "Adam(learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-08)"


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


def test_a_cosine_stays_at_its_end():
    assert dn.CosineDecay(0.1, 10, final=0.01)(25) == pytest.approx(0.01)


def test_setting_the_rate_rescales_the_rest_of_a_schedule():
    optimizer = dn.SGD(dn.StepDecay(0.1, 5, factor=0.5))
    fit(cost := new_cost(), optimizer)
    optimizer.learning_rate /= 10
    assert optimizer.learning_rate == pytest.approx(0.005)
    fit(cost, optimizer)
    assert optimizer.learning_rate == pytest.approx(0.0025)


@pytest.mark.parametrize("rate", [-0.1, np.nan, None])
def test_a_schedule_that_gives_no_rate_stops_before_that_step(rate):
    cost, expected = new_cost(), new_cost()
    with pytest.raises(ValueError, match=f"learning rate of {rate} at step 3"):
        fit(cost, dn.SGD(lambda step: 0.1 if step < 3 else rate))
    fit(expected, dn.SGD(0.1), max_steps=3)
    assert np.array_equal(cost.estimator.output(X), expected.estimator.output(X))


def test_an_own_optimizer_gets_whole_parameters_and_the_mean_gradient():
    seen = []

    class Spy(dn.Optimizer):
        def update(self, weights, gradient, state):
            seen.append(gradient.copy())

    fit(cost := new_cost(), Spy(), batch_size=23, micro_batch_size=5)
    for found, expected in zip(seen, cost.gradients(X, Y).values(), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("update", "words"),
    [
        (lambda self, weights, gradient, state: weights - gradient, "change weights in place"),
        (lambda self, weights, gradient, state: state.update(mean=gradient), "list 'mean' in state_names"),
        (lambda self, weights, gradient, state: weights.fill(np.nan), "NaN or infinite, so it was left as it was"),
        (dn.Optimizer.update, "must define update"),
    ],
)
def test_a_mistake_in_an_own_optimizer_is_named_and_costs_no_weight(update, words):
    with pytest.raises(Exception, match=words):
        fit(cost := new_cost(), type("Wrong", (dn.Optimizer,), {"update": update})())
    assert np.array_equal(cost.estimator.output(X), new_cost().estimator.output(X))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        *((f"SGD({rate})", "learning_rate must be") for rate in ("0", "-1", "'0.1'", "1e999", "True", "None")),
        ("Adam(model)", "learning_rate must be"),
        ("Adam(model.parameters)", "learning_rate must be"),
        ("Adam(CosineDecay)", "learning_rate must be"),
        ("SGD(momentum=1)", "momentum must be"),
        ("SGD(momentum=0.9, dampening=1)", "dampening must be"),
        ("SGD(clip_norm=0)", "clip_norm must be"),
        ("Adam(beta_1=(0.9, 0.99))", "beta_1 must be"),
        ("Adam(beta_2=1)", "beta_2 must be"),
        ("Adam(epsilon=0)", "epsilon must be"),
        ("AdamW(weight_decay=-1)", "weight_decay must be"),
        ("AdamW(no_decay='*.gain').attach(model)", "matches no parameter"),
        ("RMSprop(decay=1)", "decay must be"),
        ("Warmup(0.1, 0)", "steps must be at least 1"),
        ("CosineDecay(0.1, 2.5)", "steps must be a whole number"),
        ("CosineDecay(0.1, 5, final=1)", "final must be"),
        ("StepDecay(0.1, 5, factor=2)", "factor must be"),
    ],
)
def test_bad_arguments_fail_at_once_with_the_reason(call, words):
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        eval(call, {name: getattr(dn, name) for name in dn.__all__} | {"model": dn.Dense(2, 2)})
