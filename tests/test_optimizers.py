"""One table that every optimizer passes, and schedules."""

import re
from functools import partial

import numpy as np
import pytest
from support.closeness import assert_close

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


OPTIMIZERS = {
    "SGD": dn.SGD,
    "PyTorch's momentum": partial(dn.SGD, momentum=0.9, dampening=0),
    "PyTorch's Nesterov": partial(dn.SGD, momentum=0.9, dampening=0, nesterov=True),
    "momentum": partial(dn.SGD, momentum=0.9),
    "dampened Nesterov": partial(dn.SGD, momentum=0.9, dampening=0.3, nesterov=True),
    "RMSprop": dn.RMSprop,
    "tuned RMSprop": partial(dn.RMSprop, decay=0.8, epsilon=0.1),
    "Adam": dn.Adam,
    "tuned Adam": partial(dn.Adam, beta_1=0.5, beta_2=0.8, epsilon=0.1),
    "AdamW": dn.AdamW,
    "AdamW of weights alone": partial(dn.AdamW, weight_decay=0.3, no_decay="*.bias"),
    "LAMB": dn.LAMB,
    "own": Adagrad,
    "own from Adam": SubclassedAdam,
}
every_optimizer = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)


def new_cost(dtype=np.float64):
    return dn.Cost(dn.Sequential(dn.Dense(5, 19), dn.Tanh(), dn.Dense(19, 2)).astype(dtype).initialize(0), dn.MSE())


def fit(cost, optimizer, **options):
    return dn.fit(cost, X, Y, **{"optimizer": optimizer, "batch_size": 5, "epochs": 1, "progress": False} | options)


@every_optimizer
def test_two_calls_of_one_epoch_equal_one_call_of_two(build):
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
def test_an_optimizer_belongs_to_one_model(build):
    optimizer, other = build(0.02), new_cost()
    fit(cost := new_cost(), optimizer)
    fit(dn.Cost(cost.estimator, dn.MAE()), optimizer)
    for call in (lambda: fit(other, optimizer), lambda: other.update(other.gradients(X, Y), optimizer)):
        with pytest.raises(ValueError, match="state of another model"):
            call()


@every_optimizer
def test_a_zero_gradient_on_zero_weights_moves_nothing(build):
    cost = new_cost(np.float32)
    cost.estimator.update({name: array.copy() for name, array in cost.estimator.parameters.items()})
    dn.Trainer(cost, build(0.02, clip_norm=1.0)).step(X, 0 * Y)
    assert not any(array.any() for array in cost.estimator.parameters.values())


def test_defaults_are_the_documented_ones():
    assert repr(dn.SGD()) == "SGD(learning_rate=0.01, momentum=0.0, nesterov=False)"
    assert repr(dn.Adam()) == "Adam(learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-08)"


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
