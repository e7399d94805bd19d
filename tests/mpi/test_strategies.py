"""The contract of every strategy: the result of one process, bit-identical on all ranks."""

import numpy as np
import pytest
from mpi4py import MPI
from support.problems import (
    ROWS,
    arrays_of,
    assert_close,
    assert_same_on_every_rank,
    fit,
    images,
    network,
    noisy_perceptron,
    perceptron,
    residual_network,
    table,
)

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)


class NormalizedMomentum(dn.Optimizer):
    """Needs whole parameters."""

    state_names = ("velocity",)

    def update(self, weights, gradient, state):
        state["velocity"][...] = 0.9 * state["velocity"] + gradient / (1 + np.linalg.norm(gradient))
        weights -= self.learning_rate * state["velocity"]


class Adagrad(dn.Optimizer):
    state_names, elementwise = ("squares",), True

    def update(self, weights, gradient, state):
        state["squares"] += gradient**2
        weights -= self.learning_rate * gradient / np.sqrt(state["squares"] + 1e-6)


class GroupLasso(dn.Regularizer):
    def gradient(self, weights):
        return 0.01 * weights / np.linalg.norm(weights, axis=0)


class LogCosh(dn.Loss):
    def value(self, estimate, target):
        return np.log(np.cosh(estimate - target))

    def gradient(self, estimate, target):
        return np.tanh(estimate - target)


class Gain(dn.ParametricFunction):
    """Uses an array that it kept a reference to."""

    def __init__(self, size):
        self.gain = np.ones(size, np.float32)
        self.parameters = {"gain": self.gain}

    def output(self, x):
        return x * self.gain

    def gradients(self, x, output_gradient):
        return output_gradient * self.gain, {"gain": (output_gradient * x).sum(0)}


class BoundedGain(Gain):
    def update(self, steps):
        super().update(steps)
        np.clip(self.gain, 0.97, 1.03, out=self.gain)


class NoisyCentering(dn.ParametricFunction):
    """Holds built-in layers, and uses the context's randomness and sum."""

    def __init__(self, size):
        self.inner = dn.Sequential(dn.Dense(size, size), dn.Tanh(), dn.BatchNorm(size), dn.Dropout(0.3))

    def forward(self, x, context):
        if not context.training:
            return self.inner.forward(x, context)
        y, backward = self.inner.forward(x - context.sum(x.sum(0)) / context.rows + context.random(x.shape), context)

        def back(gradient):
            gradient = backward(gradient)
            return gradient - context.sum(gradient.sum(0)) / context.rows

        return y, back


def around(layer):
    return network(dn.Dense(6, 9), dn.Tanh(), layer, dn.Dense(9, 3))


def tied():
    twice = dn.Dense(6, 6)
    return network(twice, dn.Tanh(), twice, dn.Dense(6, 3))


def mixed_inputs():
    categories, numbers = dn.Input(), dn.Input()
    joined = dn.Concatenate()(dn.Embedding(5, 4)(categories), numbers)
    model = dn.Graph((categories, numbers), dn.Dense(10, 3)(joined)).initialize(0).astype(np.float64)
    return {"model": model, "data": ((np.arange(ROWS) % 5, table()[0]), table()[1])}


def jitter(x, y, random):
    return x + random.normal(0, 0.3, shape=(6,)) * random.integers(0, 2)[:, None], y


WEIGHTS = np.arange(ROWS) % 4 / 2  # some are zero
RECIPES = {
    "sgd": lambda: {"optimizer": dn.SGD(0.1)},
    "nesterov": lambda: {"optimizer": dn.SGD(0.05, 0.9, dampening=0, nesterov=True)},
    "adamw on a schedule": lambda: {"optimizer": dn.AdamW(dn.Warmup(dn.CosineDecay(0.02, 9), 3), no_decay="*.bias")},
    "rmsprop": lambda: {"optimizer": dn.RMSprop(0.01)},
    "lamb": lambda: {"optimizer": dn.LAMB(0.05)},
    "clipping": lambda: {"optimizer": dn.SGD(0.5, clip_norm=0.1)},
    "lamb with clipping": lambda: {"optimizer": dn.LAMB(0.05, clip_norm=0.1), "regularizers": {"*": dn.L2(0.01)}},
    "penalties": lambda: {"optimizer": dn.SGD(0.1), "regularizers": {"*.weight": dn.L2(0.1), "2.weight": dn.L1(0.01)}},
    "max norm": lambda: {"regularizers": {"*.weight": dn.MaxNorm(0.7)}},
    "own regularizer": lambda: {"regularizers": {"*.weight": GroupLasso()}},
    "own optimizer": lambda: {"optimizer": NormalizedMomentum(0.05, clip_norm=0.3)},
    "own elementwise optimizer": lambda: {"optimizer": Adagrad(0.05)},
    "own loss": lambda: {"loss": LogCosh(), "data": (table()[0], table()[0][:, :3] ** 2), "sample_weight": WEIGHTS},
    "own layer": lambda: {"model": around(Gain(9))},
    "own update": lambda: {"model": around(BoundedGain(9))},
    "own forward": lambda: {"model": around(NoisyCentering(9))},
    "tied layers": lambda: {"model": tied()},
    "frozen parameters": lambda: {"model": perceptron().freeze("2.*")},
    "fewer weights than ranks": lambda: {"model": perceptron().freeze("0.*", "2.*", "4.weight")},
    "mixed inputs": mixed_inputs,
    "sample and class weights": lambda: {
        "loss": dn.CrossEntropy(class_weights=[1, 0.2, 3], label_smoothing=0.1),
        "sample_weight": WEIGHTS,
    },
    "micro-batches": lambda: {"micro_batch_size": 5, "sample_weight": WEIGHTS},
    "micro-batches with batch norm": lambda: {"model": noisy_perceptron(), "micro_batch_size": 8},
    "transform": lambda: {"transform": jitter},
    "transform on micro-batches": lambda: {"transform": jitter, "micro_batch_size": 2},
    "residual network": lambda: {"model": residual_network(), "data": images()},
    "validation by steps": lambda: {"validation_data": table(21, 1), "validate_every": 3, "max_steps": 11},
}


def train(recipe, **settings):
    recipe = {"model": perceptron(), "optimizer": dn.Adam(0.01)} | RECIPES[recipe]()
    model, optimizer = recipe["model"], recipe["optimizer"]
    before = arrays_of(model)
    history = fit(**recipe | settings)
    assert any((array != before[name]).any() for name, array in model.parameters.items())
    state = {f"{name} {key}": array for name, arrays in optimizer.state.items() for key, array in arrays.items()}
    return arrays_of(model) | state | {name: np.array(values) for name, values in history.items()}


@pytest.mark.parametrize("recipe", RECIPES)
def test_fit_gives_the_result_of_one_process(recipe, strategy):
    result = train(recipe, strategy=strategy)
    assert_same_on_every_rank(result)
    assert_close(result, train(recipe, comm=MPI.COMM_SELF))


@pytest.mark.parametrize("strategy", ["fallback"], indirect=True)
def test_without_shared_memory_the_result_is_that_of_allreduce(strategy):
    expected = train("residual network", strategy="allreduce")
    np.testing.assert_equal(train("residual network", strategy=strategy), expected)


@pytest.mark.parametrize("strategy", ["shared memory", "allreduce", "fallback"], indirect=True)
def test_the_summary_names_the_strategy_that_ran(strategy, request, capsys):
    fit(perceptron(), strategy=strategy, progress=True)
    expected = "shared memory" if "shared memory" in request.node.name else "allreduce"
    report = capsys.readouterr().err
    assert f"({expected})" in report if dn.world().rank == 0 else report == ""


def test_two_calls_of_one_epoch_equal_one_call_of_two(strategy):
    whole, in_parts, optimizer = noisy_perceptron(), noisy_perceptron(), dn.Adam(0.01)
    fit(whole, comm=MPI.COMM_SELF)
    fit(in_parts, optimizer=optimizer, epochs=1, strategy=strategy)
    fit(in_parts, optimizer=optimizer, epochs=1, strategy="allreduce" if strategy == "auto" else "auto")
    assert_close(arrays_of(in_parts), arrays_of(whole))


@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_trainer_steps_equal_local_gradients_and_updates(strategy, micro_batch_size):
    (x, y), costs = table(), [dn.Cost(perceptron(), dn.CrossEntropy(), {"*": dn.L2(0.01)}) for _ in range(2)]
    shared, local = dn.Adam(0.01, clip_norm=0.5), dn.Adam(0.01, clip_norm=0.5)
    with dn.Trainer(costs[0], shared, strategy=strategy, micro_batch_size=micro_batch_size) as trainer:
        for rows in (10, 1, 2, 17, 10):
            assert trainer.step(x[:rows], y[:rows]) == pytest.approx(costs[1].value(x[:rows], y[:rows]), abs=1e-12)
            costs[1].update(costs[1].gradients(x[:rows], y[:rows]), local)
            assert_close(arrays_of(costs[0].estimator), arrays_of(costs[1].estimator))
            for cost in costs:  # hand-written loops change weights between steps
                cost.estimator.parameters["0.weight"][...] *= 0.9
    assert_close(shared.state["0.weight"], local.state["0.weight"])


def test_fit_goes_on_from_a_trainer_that_was_never_closed(strategy):
    def steps_then_fit(**settings):
        model, optimizer = perceptron(), dn.Adam(0.01)
        dn.Trainer(dn.Cost(model, dn.CrossEntropy()), optimizer, **settings).step(*table(10))
        fit(model, optimizer=optimizer, **settings)
        return arrays_of(model)

    assert_close(steps_then_fit(strategy=strategy), steps_then_fit(comm=MPI.COMM_SELF))


def test_float32_replicas_stay_bit_identical(strategy):
    model, alone = (residual_network().astype(np.float32) for _ in range(2))
    fit(model, images(), optimizer=dn.SGD(0.01), strategy=strategy)
    fit(alone, images(), optimizer=dn.SGD(0.01), comm=MPI.COMM_SELF)
    assert_same_on_every_rank(arrays_of(model))
    assert_close(arrays_of(model), arrays_of(alone), tolerance=1e-4)


def test_a_replica_that_rounds_differently_is_put_right(strategy, repairs):
    class RoundsItsOwnWay(dn.Optimizer):
        def update(self, weights, gradient, state):
            weights -= self.learning_rate * gradient * (1 + 1e-13 * dn.world().rank)

    model = perceptron()
    fit(model, optimizer=RoundsItsOwnWay(0.1), strategy=strategy)
    repairs.clear()
    assert_same_on_every_rank(arrays_of(model))
