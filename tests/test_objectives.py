"""Objectives, dicts of data sets, several outputs and a loss's own parameters, through `fit` and its kin."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.objectives import (
    EDGE,
    KNOWN,
    LABELS,
    POINTS,
    SETS,
    SIZES,
    VALUES,
    Noisy,
    TwoHeads,
    burgers,
    burgers_by_hand,
    network,
    train,
    two_sets,
)
from support.problems import assert_close, assert_identical

import distnet as dn


def test_burgers_terms_are_those_worked_out_by_hand():
    cost = dn.Objective(model := network(), burgers)
    before = burgers_by_hand(model, POINTS, EDGE, KNOWN)
    assert cost.value(SETS) == pytest.approx(sum(before.values()))
    assert dn.check_gradients(cost, SETS)
    found = train(cost, SETS, batch_size=20, epochs=1, validation_data=SETS)
    after = burgers_by_hand(model, POINTS, EDGE, KNOWN)
    for name in ("residual", "edge"):
        assert (found[name][0], found[f"val_{name}"][0]) == pytest.approx((before[name], after[name]))
    assert found["val_loss"][0] == pytest.approx(sum(after.values()))


def test_the_shorter_set_goes_round_from_one_epoch_into_the_next():
    found = train(dn.Objective(network(), two_sets), SETS, batch_size=SIZES, shuffle=False)
    cost, optimizer = dn.Objective(network(), two_sets), dn.Adam(0.02)
    with dn.Trainer(stepped := dn.Objective(network(), two_sets), dn.Adam(0.02)) as trainer:
        for step in range(6):
            inside, edge = slice(step % 3 * 8, step % 3 * 8 + 8), slice(step % 2 * 4, step % 2 * 4 + 4)
            batch = {"inside": POINTS[inside], "edge": (EDGE[edge], KNOWN[edge])}
            assert trainer.step(batch) == pytest.approx(cost.value(batch))
            cost.update(cost.gradients(batch), optimizer)
    for each in (cost, stepped):
        assert_close({name: found[name] for name in each.estimator.parameters}, dict(each.estimator.parameters))


def test_micro_batches_and_eager_runs_change_nothing(monkeypatch):
    def run(**settings):
        return train(dn.Objective(network(), two_sets), SETS, batch_size=SIZES, validation_data=SETS, **settings)

    expected = run()
    assert_close(run(micro_batch_size=4), expected)
    monkeypatch.setenv("DISTNET_EAGER", "1")
    assert_close(run(), expected)


def test_evaluation_counts_each_row_of_each_set_once():
    a, b = np.random.default_rng(0).normal(size=(2, 2100, 2))
    cost = dn.Objective(model := network(), lambda m, x: 2 * (np.mean(m(x["a"]) ** 2) - m(x["b"]).mean()))
    expected = 2 * (np.mean(model.output(a) ** 2) - model.output(b[:1100]).mean())
    assert dn.evaluate(cost, {"a": a, "b": b[:1100]}) == pytest.approx({"loss": expected}, rel=1e-12)


def test_a_resume_inside_an_epoch_keeps_the_terms_and_each_sets_place(tmp_path):
    def run(data=SETS, **settings):
        return train(dn.Objective(network(), two_sets), data, batch_size=SIZES, **settings)

    run(checkpoint=tmp_path, max_steps=4)
    with pytest.raises(dn.MismatchError, match=r"x\['edge'\]\[1\]"):
        run(SETS | {"edge": (EDGE, -KNOWN)}, checkpoint=tmp_path)
    assert_identical(run(checkpoint=tmp_path), run())


def test_a_callbacks_change_to_a_set_and_a_transform_of_it_agree():
    known = KNOWN.copy()
    flip = SimpleNamespace(on_start=lambda _state: np.negative(known, known) is None)
    found = train(dn.Objective(network(), two_sets), SETS | {"edge": (EDGE, known)}, batch_size=SIZES, callbacks=flip)
    transform = {"edge": lambda x, _random: (x[0], -x[1])}
    assert_close(found, train(dn.Objective(network(), two_sets), SETS, batch_size=SIZES, transform=transform))


def test_weights_apply_without_targets_and_masks_with_them():
    weights, model = np.arange(20.0), network()
    cost = dn.Objective(model, lambda m, x: {"size": m(x) ** 2, "penalty": m.parameters["0.weight"] ** 2})
    size = np.average(model.output(POINTS)[:, 0] ** 2, weights=weights)
    penalty = np.mean(model.parameters["0.weight"] ** 2)
    assert cost.value(POINTS, sample_weight=weights) == pytest.approx(size + penalty)
    found = train(cost, POINTS, sample_weight=weights, batch_size=20, epochs=1, validation_data=POINTS)
    assert (found["size"][0], found["penalty"][0]) == pytest.approx((size, penalty))
    masked, settings = np.ma.masked_less(VALUES, -0.3), {"validation_data": (POINTS, VALUES), "metrics": "mae"}
    expected = train(dn.Cost(network(), dn.MSE()), POINTS, masked, **settings)
    assert_close(train(dn.Objective(network(), lambda m, x, y: (m(x) - y) ** 2), POINTS, masked, **settings), expected)


def test_a_function_may_leave_nan_out_of_training_and_validation():
    y = np.where(VALUES < 0, np.nan, VALUES)
    cost = dn.Cost(network(), lambda estimate, y: np.where(np.isnan(y), 0, (estimate - y) ** 2))
    found = train(cost, POINTS, y, validation_data=(POINTS, y))
    assert found["val_loss"][-1] == pytest.approx(np.nansum((cost.estimator.output(POINTS) - y) ** 2) / 20)


class Inverse:
    def __init__(self):
        self.net, self.parameters = network(), {"gain": np.ones(1)}


@pytest.mark.parametrize(
    ("new", "function"),
    [
        (Inverse, lambda m, x, y: (np.exp(m.parameters["gain"]) * m.net(x) - y) ** 2),
        (lambda: {"net": network(), "gain": np.ones(1)}, lambda m, x, y: (np.exp(m["gain"]) * m["net"](x) - y) ** 2),
    ],
)
def test_any_object_that_holds_layers_and_parameters_is_a_model(new, function, tmp_path):
    def run(model, **settings):
        return train(dn.Objective(model, function, {"gain": dn.L2(0.1)}), POINTS, VALUES, **settings)

    assert dn.check_gradients(dn.Objective(new(), function), POINTS, VALUES)
    expected, best = run(new()), dn.SaveBest(tmp_path / "best.safetensors", "loss")
    run(new(), checkpoint=tmp_path / "run", max_steps=2)
    assert_identical(run(new(), checkpoint=tmp_path / "run", callbacks=[best, lambda _state: None]), expected)
    loaded = dn.load(best.path, new())
    assert dn.Objective(loaded, function).trainable.parameters["gain"] == expected["gain"] != 1


def test_each_output_has_its_own_loss_mask_and_metrics():
    cost, values = dn.Cost(model := TwoHeads(), (dn.MSE(), dn.CrossEntropy())), np.ma.masked_less(VALUES, -0.3)
    estimate, logits = model.output(POINTS)
    squared = np.mean((estimate - values) ** 2)
    entropy = np.mean(np.logaddexp(*logits.T) - logits[range(20), LABELS])
    expected = {"loss": squared + entropy, "loss_0": squared, "loss_1": entropy}
    metrics = {"mae_0": np.mean(abs(estimate - values)), "accuracy_1": np.mean(logits.argmax(1) == LABELS)}
    assert dn.evaluate(cost, POINTS, (values, LABELS), metrics=(["mae"], [])) == pytest.approx(expected | metrics)
    assert cost.value(POINTS, (values, LABELS)) == pytest.approx(squared + entropy)
    assert dn.check_gradients(cost, POINTS, (values, LABELS))
    data = POINTS, (values, LABELS)
    found = train(cost, *data, batch_size=20, epochs=1, validation_data=data, transform=lambda x, y, _: (x, y))
    assert {name: found[name][0] for name in expected} == pytest.approx(expected)


def test_one_function_takes_all_outputs_and_targets():
    def both(estimate, y):
        return (estimate[0] - y[0]) ** 2 + np.mean((estimate[1] - y[1]) ** 2, 1, keepdims=True)

    found = train(dn.Cost(TwoHeads(), both), POINTS, (VALUES, POINTS))
    expected = train(dn.Cost(TwoHeads(), dn.MSE()), POINTS, (VALUES, POINTS))
    assert_close(found, {name: expected[name] for name in found})


def test_a_losss_parameters_are_trained_kept_and_restored(tmp_path):
    def run(**settings):
        return train(dn.Cost(network(), Noisy(), {"loss.*": dn.L2(0.5)}), POINTS, VALUES, **settings)

    expected = run()
    assert dn.check_gradients(dn.Cost(network(), Noisy()), POINTS, VALUES)
    assert 0 > expected["loss.log_variance"] != train(dn.Cost(network(), Noisy()), POINTS, VALUES)["loss.log_variance"]
    run(checkpoint=tmp_path, max_steps=4)
    assert_identical(run(checkpoint=tmp_path), expected)
    assert np.array_equal(dn.load(tmp_path).parameters["0.weight"], expected["0.weight"])
    stopped = run(callbacks=dn.EarlyStopping("loss", min_delta=1e9))
    assert stopped["loss.log_variance"] == run(epochs=1)["loss.log_variance"]


def test_save_best_scores_an_earlier_model_of_another_shape_with_the_objective(tmp_path):
    perfect = dn.Dense(2, 1).astype(np.float64)
    perfect.parameters["weight"][...] = 0
    dn.save(perfect, path := tmp_path / "best.safetensors")
    train(dn.Objective(network(), lambda m, x: m(x) ** 2), POINTS, callbacks=dn.SaveBest(path, "loss"))
    assert isinstance(dn.load(path), dn.Dense)


def test_an_unseeded_variable_of_a_layer_is_no_resume(tmp_path):
    def run(matrix):
        class Fourier(dn.ParametricFunction):
            def compute(self, x):
                return np.sin(x @ matrix)

        return train(dn.Cost(dn.Sequential(Fourier(), network()), dn.MSE()), POINTS, VALUES, checkpoint=tmp_path)

    assert_identical(run(np.eye(2)), run(np.eye(2)))
    with pytest.raises(dn.MismatchError, match="matrix"):
        run(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"batch_size": {"inside": 4}}, ValueError, "the data sets are"),
        ({"y": VALUES}, TypeError, "put them in its tuples"),
        ({"x": SETS | {"edge": (EDGE, KNOWN[:3])}}, ValueError, r"x\['edge'\]\[1\] has 3"),
        ({"x": SETS | {"inside": POINTS[:0]}}, ValueError, "empty"),
        ({"x": SETS | {"edge": (EDGE, KNOWN * [[1], [1], [np.nan], [1], [1], [1]])}}, dn.NonFiniteError, "row 2 of x"),
        ({"validation_data": SETS, "metrics": "mae"}, ValueError, "return them as terms"),
        ({"transform": lambda x, _: x}, TypeError, "must be a dict too"),
    ],
)
def test_what_cannot_be_meant_is_refused(settings, error, words):
    with pytest.raises(error, match=words):
        train(dn.Objective(network(), two_sets), **{"x": SETS, "batch_size": SIZES} | settings)
