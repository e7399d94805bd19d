"""L-BFGS in one process. tests/peers compares its steps with PyTorch's."""

import numpy as np
import pytest
from support.optimizing import RUNS, one_step
from support.problems import ROWS, arrays_of, assert_close, assert_identical, fit, network, perceptron, table

import distnet as dn
from distnet.distributed.strategies import Allreduce

X = np.random.default_rng(0).normal(size=(40, 4)) * [1, 10, 0.1, 3]
Y = X @ [[1.0], [-2.0], [3.0], [0.5]] + np.sin(X[:, :1])


def descend(cost, *data, steps=30, **settings):
    defaults = {"optimizer": dn.LBFGS(), "batch_size": len(data[0]), "epochs": steps, "progress": False}
    return dn.fit(cost, *data, **defaults | settings)


def linear(dtype=np.float64):
    return dn.Dense(4, 1, bias=False).initialize(0).astype(dtype)


class Ridge(dn.Regularizer):
    def gradient(self, weights):
        return 0.6 * weights


class RidgeWithValue(Ridge):
    def value(self, weights):
        return 0.3 * weights**2


@pytest.fixture
def passes(monkeypatch):
    calls, exchange = [], Allreduce.exchange
    monkeypatch.setattr(Allreduce, "exchange", lambda self: calls.append(1) or exchange(self))
    return calls


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
@pytest.mark.parametrize("regularizer", [dn.L2(0.6), lambda w: 0.3 * w**2, RidgeWithValue()])
def test_it_reaches_the_weighted_ridge_solution_and_stays_there(regularizer, dtype, tolerance):
    model, weights = linear(dtype), np.linspace(0, 2, 40)
    descend(dn.Cost(model, dn.MSE(), {"weight": regularizer}), X, Y, steps=60, sample_weight=weights)
    weighted = X.T * weights / weights.sum()
    expected = np.linalg.solve(weighted @ X + 0.3 * np.eye(4), weighted @ Y)
    np.testing.assert_allclose(model.parameters["weight"], expected, atol=tolerance)


def test_the_scale_of_the_loss_does_not_stall_it():
    model = linear()
    descend(dn.Cost(model, lambda estimate, target: 1e-14 * (estimate - target) ** 2), X, Y, steps=60)
    np.testing.assert_allclose(model.parameters["weight"], np.linalg.lstsq(X, Y)[0], atol=1e-8)


def test_a_trial_that_gives_nan_backs_off():
    model = dn.Dense(1, 1, bias=False).astype(np.float64)
    model.parameters["weight"] = np.zeros((1, 1))
    descend(dn.Objective(model, lambda model, x: -np.log(1 - model(x)) - 3 * model(x)), np.full((2, 1), 500.0))
    assert model.parameters["weight"].item() == pytest.approx(2 / 3 / 500)


def test_nan_at_the_start_is_refused():
    model = linear()
    before = arrays_of(model)
    with pytest.raises(dn.NonFiniteError, match="step 1 was not taken"):
        descend(dn.Objective(model, lambda model, x: np.log(model(x))), X)
    with pytest.raises(dn.NonFiniteError, match="a regularizer"):
        descend(dn.Cost(model, dn.MSE(), {"weight": lambda w: np.log(-w * w)}), X, Y)
    assert_identical(arrays_of(model), before)


@pytest.mark.parametrize("way", ["fit", "callback", "Trainer"])
def test_a_step_on_an_unchanged_batch_takes_about_one_pass(way, passes):
    cost = dn.Cost(network(dn.Dense(4, 9), dn.Tanh(), dn.Dense(9, 1)), dn.MSE())
    if way == "Trainer":
        trainer = dn.Trainer(cost, dn.LBFGS())
        for _ in range(40):
            trainer.step(X / 10, Y / 10)
    else:
        descend(cost, X / 10, Y / 10, steps=40, callbacks=[lambda state: None] * (way == "callback"))
    assert 40 < len(passes) < 60


@pytest.mark.parametrize("change", ["number", "data", "weights", "frozen weights"])
def test_what_a_callback_changes_is_seen_by_the_next_step(change):
    model, x, scale, expected = network(dn.Dense(4, 1)), X.copy(), [1.0], []
    model.freeze("0.bias")
    cost = dn.Cost(model, lambda estimate, target: scale[0] * (estimate - target) ** 2)
    changed = {"number": scale, "data": x, "weights": model[0].parameters["weight"]}

    def meddle(state):
        changed.get(change, model[0].parameters["bias"])[0] += 1
        expected.append(scale[0] * np.mean((model(x) - Y) ** 2))

    np.testing.assert_allclose(descend(cost, x, Y, steps=4, callbacks=meddle)["loss"][1:], expected[:-1], rtol=1e-12)


def test_batch_norm_takes_in_one_pass_a_step_at_the_new_weights(passes):
    model, (x, y) = network(dn.Dense(6, 3), dn.BatchNorm(3)), table()
    descend(dn.Cost(model, dn.CrossEntropy()), x, y, steps=1, optimizer=dn.LBFGS(1e-4))
    assert len(passes) > 3
    np.testing.assert_allclose(model.buffers["1.running_mean"], 0.1 * model[0](x).mean(0), atol=1e-14)


def test_a_layer_with_its_own_gradient_sees_each_trial_and_may_fail_in_one():
    class Own(dn.ParametricFunction):
        limit = np.inf

        def __init__(self):
            self.parameters = {"weight": np.zeros((4, 1))}

        def output(self, x):
            if abs(self.parameters["weight"]).max() > self.limit:
                raise ArithmeticError("out of range")
            return x @ self.parameters["weight"]

        def gradients(self, x, gradient):
            return gradient @ self.parameters["weight"].T, {"weight": x.T @ gradient}

    descend(dn.Cost(model := Own().astype(np.float64), dn.MSE()), X, Y)
    np.testing.assert_allclose(model.parameters["weight"], np.linalg.lstsq(X, Y)[0], atol=1e-9)
    (model := Own()).limit = 0.01
    with pytest.raises(ArithmeticError):
        descend(dn.Cost(model, dn.MSE()), X, Y)
    assert not model.parameters["weight"].any()


def test_two_calls_equal_one_and_unfreezing_starts_a_new_history():
    def trained(*epochs, renews=False):
        model, optimizer = perceptron(), dn.LBFGS()
        model.freeze("0.*")
        for count in epochs:
            fit(model, optimizer=optimizer, batch_size=ROWS, epochs=count)
        assert_identical(arrays_of(model[0]), arrays_of(perceptron()[0]))
        model.unfreeze()
        fit(model, optimizer=dn.LBFGS() if renews else optimizer, batch_size=ROWS)
        return arrays_of(model)

    assert_close(trained(2, 3), trained(5, renews=True), 0)


@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumed_after_every_step_is_bit_identical(run, tmp_path):
    for _ in range(5):
        one_step(run, tmp_path)
    assert_identical(run(checkpoint=tmp_path), run())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regularizers": {"0.weight": dn.MaxNorm(1)}}, "cannot keep to the constraint MaxNorm"),
        ({"regularizers": {"0.weight": Ridge()}}, r"method value\(weights\)"),
        ({"compression": "bfloat16"}, "leave out compression"),
        ({"sync_every": 2}, "leave out sync_every"),
    ],
)
def test_what_would_mislead_the_line_search_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(perceptron(), optimizer=dn.LBFGS(), **settings)


def test_a_step_from_a_gradient_alone_is_refused():
    cost = dn.Cost(linear(), dn.MSE())
    with pytest.raises(TypeError, match=r"needs dn\.fit or a dn\.Trainer"):
        cost.update(cost.gradients(X, Y), dn.LBFGS())


def test_a_dict_of_data_sets_records_its_terms_at_the_start_of_each_step(passes):
    def objective(model, batch):
        x, y = batch["known"]
        return {"misfit": (model(x) - y) ** 2, "size": 0.1 * model(batch["free"]) ** 2}

    model, data = linear(), {"known": (X, Y), "free": X[:7]}
    start, settings = np.mean((model(X) - Y) ** 2), {"batch_size": 40, "epochs": 20, "micro_batch_size": 16}
    history = dn.fit(dn.Objective(model, objective), data, optimizer=dn.LBFGS(), progress=False, **settings)
    expected = np.linalg.solve(X.T @ X / 40 + 0.1 * X[:7].T @ X[:7] / 7, X.T @ Y / 40)
    np.testing.assert_allclose(model.parameters["weight"], expected, atol=1e-8)
    np.testing.assert_allclose(np.add(history["misfit"], history["size"]), history["loss"], rtol=1e-12)
    assert history["misfit"][0] == pytest.approx(start)
    assert len(passes) < 38
