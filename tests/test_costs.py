"""Losses, their weights, and regularizers."""

import copy
import gc
import re
import weakref

import numpy as np
import pytest
from support.closeness import assert_close

import distnet as dn

random = np.random.default_rng(0)
ROWS, CLASS_WEIGHTS = 11, [0.5, 2.0, 0.0, 1.0]
X, PIXELS = random.standard_normal((ROWS, 3)), random.standard_normal((ROWS, 2, 5, 3))
VALUES, LABELS = 2 * random.standard_normal((ROWS, 4)), np.arange(ROWS) % 4
BITS, PROBABILITIES = (VALUES > 0).astype(int), random.dirichlet(np.ones(4), ROWS)
PIXEL_LABELS = random.integers(4, size=(ROWS, 2, 5))


class LogCosh(dn.Loss):
    def value(self, estimate, target):
        return np.log(np.cosh(estimate - target))

    def gradient(self, estimate, target):
        return np.tanh(estimate - target)


class Margin(dn.Loss):
    """One loss for each row, from labels."""

    matching_shapes = False

    def value(self, estimate, target):
        return np.square(1 - estimate[np.arange(len(target)), target])

    def gradient(self, estimate, target):
        return 2 * (estimate - 1) * np.eye(estimate.shape[1])[target]


# Each loss with its data.
LOSSES = {
    "MSE": (dn.MSE(), X, VALUES),
    "MSE of pixels": (dn.MSE(), PIXELS, random.standard_normal((ROWS, 2, 5, 4))),
    "MAE": (dn.MAE(), X, VALUES),
    "Huber": (dn.Huber(1.5), X, VALUES),
    "labels": (dn.CrossEntropy(), X, LABELS),
    "probabilities": (dn.CrossEntropy(), X, PROBABILITIES),
    "smoothing": (dn.CrossEntropy(label_smoothing=0.2), X, LABELS),
    "class weights": (dn.CrossEntropy(class_weights=CLASS_WEIGHTS), X, LABELS),
    **{
        f"weighted and smoothed {name}": (
            dn.CrossEntropy(class_weights=np.array(CLASS_WEIGHTS), label_smoothing=0.1),
            *data,
        )
        for name, data in {"labels": (X, LABELS), "rows": (X, PROBABILITIES), "pixels": (PIXELS, PIXEL_LABELS)}.items()
    },
    "binary": (dn.BinaryCrossEntropy(), X, BITS),
    "soft binary": (dn.BinaryCrossEntropy(), X, PROBABILITIES),
    "weighted binary": (dn.BinaryCrossEntropy(class_weights=(0.5, 3), label_smoothing=0.2), X, BITS),
    "own": (LogCosh(), X, VALUES),
    "own of labels": (Margin(), X, LABELS),
}
ENDINGS = {dn.CrossEntropy: dn.Softmax, dn.BinaryCrossEntropy: dn.Sigmoid}
every_classifier = pytest.mark.parametrize(
    ("loss", "x", "y"), [pytest.param(*case, id=name) for name, case in LOSSES.items() if type(case[0]) in ENDINGS]
)


def dense(dtype=np.float64, outputs=4):
    return dn.Sequential(dn.Dense(3, outputs)).astype(dtype).initialize(0)


def fit(cost, x, y, **options):
    settings = {"optimizer": dn.SGD(0.5), "batch_size": ROWS, "epochs": 1, "progress": False}
    return dn.fit(cost, x, y, **settings | options)


def test_weights_for_pixels_mask_them():
    cost, mask = dn.Cost(dense(), dn.CrossEntropy()), random.random(PIXEL_LABELS.shape) < 0.5
    for name, gradient in cost.gradients(PIXELS, PIXEL_LABELS, sample_weight=mask).items():
        assert_close(gradient, cost.gradients(PIXELS[mask], PIXEL_LABELS[mask])[name])
    expected = cost.value(PIXELS[mask], PIXEL_LABELS[mask])
    assert fit(cost, PIXELS, PIXEL_LABELS, sample_weight=mask)["loss"] == pytest.approx([expected])


def test_a_batch_without_weight_changes_nothing():
    cost = dn.Cost(dense(), dn.CrossEntropy(class_weights=CLASS_WEIGHTS))
    assert fit(cost, X, np.full(ROWS, 2))["loss"] == [0]
    assert np.array_equal(cost.estimator.output(X), dense().output(X))


@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@every_classifier
def test_a_final_softmax_or_sigmoid_changes_nothing(loss, x, y, dtype, scale):
    results, x = [], x * scale
    for model in (dense(dtype), dn.Sequential(dn.Sequential(dense(dtype), ENDINGS[type(loss)]()))):
        cost = dn.Cost(model, loss)
        results.append([*cost.gradients(x, y).values(), *dn.evaluate(cost, x, y).values()])
        results[-1] += [fit(cost, x, y, epochs=2)["loss"], *model.parameters.values()]
    np.testing.assert_equal(*results)
    assert all(np.isfinite(each).all() for each in results[0])


@every_classifier
def test_probabilities_as_estimates_give_the_gradients_of_logits(loss, x, y):
    model, expected = dn.Sequential(dense(), ENDINGS[type(loss)]()), dn.Cost(dense(), loss)
    cost, estimate = dn.Cost(model, loss), model.output(x)
    assert cost.cost_for_estimate(estimate, y) == pytest.approx(expected.value(x, y))
    found = model.gradients(x, cost.gradient_for_estimate(estimate, y))[1]
    for gradient, wanted in zip(found.values(), expected.gradients(x, y).values(), strict=True):
        assert_close(gradient, wanted)
    saturated = model.astype(np.float32).output(x * 1e4)
    assert 0 <= cost.cost_for_estimate(saturated, y) < np.inf
    assert np.isfinite(cost.gradient_for_estimate(saturated, y)).all()


@pytest.mark.parametrize(
    ("loss", "y", "ending"),
    [
        (dn.CrossEntropy(), LABELS, (dn.Softmax(), dn.Identity())),
        (dn.BinaryCrossEntropy(), BITS, (dn.Sigmoid(), dn.Flatten())),
        (dn.BinaryCrossEntropy(), BITS, (dn.Sequential(dn.Sigmoid(), dn.Reshape(2, 2)), dn.Reshape(4))),
    ],
)
def test_a_final_softmax_or_sigmoid_is_seen_behind_layers_that_change_no_value(loss, y, ending):
    assert dn.Cost(dn.Sequential(dense(), *ending), loss).value(X, y) == dn.Cost(dense(), loss).value(X, y)


def test_a_softmax_hidden_in_an_own_layer_is_never_applied_twice():
    class Classifier(dn.ParametricFunction):
        def __init__(self):
            self.inner = dn.Sequential(dense(), dn.Softmax())

        def forward(self, x, context):
            return self.inner.forward(x, context)

    for call in (fit, dn.evaluate, dn.Cost.gradients):
        with pytest.raises(ValueError, match=r"softmax twice.*from_logits=False"):
            call(dn.Cost(Classifier(), dn.CrossEntropy()), X, LABELS)
    expected = fit(dn.Cost(dense(), dn.CrossEntropy()), X, LABELS, epochs=3, validation_data=(X, LABELS))
    for cost in (
        dn.Cost(Classifier(), dn.CrossEntropy(), from_logits=False),
        dn.Cost(Classifier(), dn.CrossEntropy(from_logits=False)),
    ):
        history = fit(cost, X, LABELS, epochs=3, validation_data=(X, LABELS))
        assert history["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-12)


def test_from_logits_overrides_what_cost_sees():
    model = dn.Sequential(dense(), dn.Softmax())
    logits = model.output(X)
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(ROWS), LABELS])
    assert fit(dn.Cost(model, dn.CrossEntropy(), from_logits=True), X, LABELS)["loss"] == pytest.approx([expected])
    with pytest.raises(ValueError, match="expected probabilities"):
        fit(dn.Cost(dense(), dn.CrossEntropy(), from_logits=False), X, LABELS)


@pytest.mark.parametrize("loss", [dn.MSE(), dn.MAE(), dn.Huber(), dn.BinaryCrossEntropy(), LogCosh()], ids=repr)
def test_targets_without_a_column_axis_mean_one_column(loss):
    results = []
    for y in (BITS[:, 0], BITS[:, :1]):
        cost = dn.Cost(dense(outputs=1), loss)
        results.append([cost.gradients(X, y), dict(fit(cost, X, y, epochs=2, validation_data=(X, y), metrics="r2"))])
    np.testing.assert_equal(*results)


def test_labels_may_be_a_column_floats_booleans_or_one_hot():
    cost, labels = dn.Cost(dense(), dn.CrossEntropy()), LABELS % 2
    for y in (labels[:, None], labels.astype(np.float16), labels == 1, np.eye(4, dtype=bool)[labels], labels.tolist()):
        np.testing.assert_equal(cost.gradients(X, y), cost.gradients(X, labels))
        assert dn.evaluate(cost, X, y) == dn.evaluate(cost, X, labels)


@pytest.mark.parametrize(
    ("loss", "outputs", "y", "words"),
    [
        (dn.MSE(), 4, VALUES[:, 0], "gives shape (batch, 4), but the targets have shape (batch,)"),
        (dn.MSE(), 4, VALUES[:, :1], "targets have shape (batch, 1)"),
        (dn.MSE(), 1, VALUES, "targets have shape (batch, 4)"),
        (dn.MSE(), 4, VALUES[:1], "11 rows, but y has 1"),
        (LogCosh(), 4, LABELS, "matching_shapes = False"),
        (dn.CrossEntropy(), 1, LABELS % 2, "use two outputs, or BinaryCrossEntropy"),
        (dn.CrossEntropy(), 4, np.eye(5)[LABELS], "not (batch, 5)"),
        (dn.CrossEntropy(), 4, LABELS + 1, "label 4 is out of range"),
        (dn.CrossEntropy(), 4, np.where(LABELS == 3, -1, LABELS), "label -1 is out of range"),
        (dn.CrossEntropy(), 4, LABELS / 2, "not fractional like 0.5"),
        (dn.CrossEntropy(), 4, BITS * 2, "sum to 1"),
        (dn.CrossEntropy(class_weights=[1, 2]), 4, LABELS, "2 class_weights, but 4 classes"),
        (dn.BinaryCrossEntropy(), 1, LABELS, "from 0 to 1, and 2 is out of range"),
        (dn.BinaryCrossEntropy(), 4, 2 * BITS - 1, "-1 is out of range"),
    ],
)
def test_targets_that_do_not_suit_the_loss_are_refused_everywhere(loss, outputs, y, words):
    cost = dn.Cost(dense(outputs=outputs), loss)
    warm = dn.Trainer(cost, dn.SGD())
    for call in (
        lambda: cost.gradients(X, y),
        lambda: cost.cost_for_estimate(cost.estimator.output(X), y),
        lambda: dn.evaluate(cost, X, y),
        lambda: fit(cost, X, y, batch_size=1, shuffle=False),
        lambda: warm.step(X, y),
    ):
        with pytest.raises(ValueError, match=re.escape(words)):
            call()
    assert np.array_equal(cost.estimator.output(X), dense(outputs=outputs).output(X))


@pytest.mark.parametrize("wrong", [4, -1, 0.5, np.nan, np.inf])
def test_a_trainer_refuses_a_bad_label_in_a_later_batch(wrong):
    cost, labels = dn.Cost(dense(), dn.CrossEntropy()), LABELS.astype(float)
    trainer = dn.Trainer(cost, dn.Adam())
    trainer.step(X, labels)
    labels[7], before = wrong, cost.estimator.output(X)
    with pytest.raises(ValueError, match=r"label|row 7 of y"):
        trainer.step(X, labels)
    assert np.array_equal(cost.estimator.output(X), before)
    assert trainer.optimizer.step == 1


def test_numerical_gradients_of_a_float32_model_are_accurate_and_leave_it_alone():
    cost = dn.Cost(dn.Sequential(dense(np.float32), dn.Softmax()), dn.CrossEntropy(), {"*": dn.L2(9.0)})
    for name, gradient in cost.numerical_gradients(X, LABELS).items():
        assert gradient.dtype == np.float32
        assert_close(gradient, cost.gradients(X, LABELS)[name])
    assert np.array_equal(cost.estimator[0].output(X), dense(np.float32).output(X))


class Orthogonal(dn.Regularizer):
    def gradient(self, weights):
        return 0.4 * weights @ (weights.T @ weights - np.eye(weights.shape[1]))


class NonNegative(dn.Regularizer):
    def project(self, weights):
        np.maximum(weights, 0, out=weights)


def test_max_norm_bounds_each_filter_and_leaves_a_zero_bias_alone():
    layer = dn.Conv2D(3, 5, 2).initialize(0)
    for array in layer.parameters.values():
        dn.MaxNorm(0.1).project(array)
    assert_close(np.linalg.norm(layer.parameters["weight"].reshape(-1, 5), axis=0), [0.1] * 5)
    assert not layer.parameters["bias"].any()


def test_repeated_calls_follow_what_changes_between_them():
    """Against a new cost on a copy, which has recorded nothing."""
    cost, optimizer = dn.Cost(dense(), dn.Huber(), {"0.weight": dn.L2(0.1)}), dn.SGD(0.1, momentum=0.5)
    for step, change in enumerate(
        [
            *[lambda: None] * 2,
            lambda: cost.estimator.initialize(3),
            lambda: setattr(cost.loss, "delta", 0.1),
            lambda: setattr(cost, "loss", dn.MAE()),
            lambda: cost.regularizers["0.weight"].append(dn.L1(0.1)),
            lambda: setattr(optimizer, "clip_norm", 0.01),
            lambda: optimizer.state.clear(),
            lambda: fit(cost, X, VALUES, optimizer=optimizer),
            lambda: cost.estimator.freeze("0.bias"),
            lambda: cost.estimator.astype(np.float32),
        ]
    ):
        change()
        results = []
        for each, its_optimizer in (copy.deepcopy((cost, optimizer)), (cost, optimizer)):
            each.update(gradients := each.gradients(X + step, VALUES), its_optimizer)
            results.append([gradients, each.value(X, VALUES), each.gradient_for_estimate(VALUES * step, VALUES)])
        np.testing.assert_equal(*results)


def test_a_cost_that_was_used_keeps_no_model_alive():
    cost = dn.Cost(dn.Sequential(dense(), dn.Softmax()), dn.CrossEntropy())
    cost.update(cost.gradients(X, LABELS), dn.Adam())
    fit(cost, X, LABELS, validation_data=(X, LABELS))
    layer = weakref.ref(cost.estimator[0][0])
    del cost
    for _ in range(3):  # each cache lets go of the next
        gc.collect()
    assert layer() is None


def test_update_keeps_the_callers_gradients_and_refuses_bad_ones_whole():
    cost, optimizer = dn.Cost(dense(), dn.MSE(), {"*": dn.L2(1.0)}), dn.SGD()
    good = cost.gradients(X, VALUES)
    for bad in ({"0.bias": np.full(4, np.nan)}, {"0.bias": np.ones(1)}, {"1.bias": np.ones(4)}):
        with pytest.raises((ValueError, KeyError), match=r"\.bias"):
            cost.update(good | bad, optimizer)
    cost.update(good, optimizer)
    np.testing.assert_equal(good, dn.Cost(dense(), dn.MSE()).gradients(X, VALUES))
    start = dense().parameters["0.weight"]
    assert_close(cost.estimator.parameters["0.weight"], start - 0.01 * (good["0.weight"] + start))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("Cost(model, MSE)", "loss is the class MSE; call it"),
        ("Cost(model, 'mse')", "loss must be a dn.Loss"),
        ("Cost(MSE(), model)", "estimator must be a dn.ParametricFunction"),
        ("Cost(model, MSE(), L2(0.1))", "regularizers must map names to regularizers"),
        ("Cost(model, MSE(), {'*.weight': 0.1})", "must be a dn.Regularizer"),
        ("Cost(model, MSE(), {'*.wieght': L2(1)})", "'*.wieght' matches no parameter; the model has 0.weight, 0.bias"),
        ("Cost(model, CrossEntropy(), from_logits='no')", "from_logits must be True or False"),
        ("L2(-1)", "strength must be a finite number at least 0"),
        ("MaxNorm(0)", "limit must be a finite number above 0"),
        ("Huber(0)", "delta must be"),
        ("CrossEntropy(label_smoothing=1)", "label_smoothing must be"),
        ("CrossEntropy(class_weights=[1, -1])", "each class weight must be"),
        ("CrossEntropy(class_weights=[0, 0])", "a weight above 0"),
        ("CrossEntropy(class_weights={0: 1, 1: 2})", "one weight for each class"),
        ("BinaryCrossEntropy(class_weights=3.0)", "one weight for each class"),
        ("BinaryCrossEntropy(class_weights=[1, 2, 3])", "3 class_weights, but 2 classes"),
        ("check_gradients(Cost(ReLU(), MSE()), [[1]], [[1]])", "no parameters to check"),
    ],
)
def test_bad_arguments_fail_at_once_with_the_reason(call, words):
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        eval(call, {name: getattr(dn, name) for name in dn.__all__} | {"model": dense()})
