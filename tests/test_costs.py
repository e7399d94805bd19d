"""Losses, their weights, and regularizers."""

import copy
import gc
import re
import weakref

import numpy as np
import pytest
import torch
from support.reference import Twin, assert_close, tensor
from torch.nn import functional as F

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


# The loss, its data, and PyTorch's losses with what each counts for.
LOSSES = {
    "MSE": (dn.MSE(), X, VALUES, plain(F.mse_loss)),
    "MSE of pixels": (dn.MSE(), PIXELS, random.standard_normal((ROWS, 2, 5, 4)), plain(F.mse_loss)),
    "MAE": (dn.MAE(), X, VALUES, plain(F.l1_loss)),
    "Huber": (dn.Huber(1.5), X, VALUES, plain(F.huber_loss, delta=1.5)),
    "labels": (dn.CrossEntropy(), X, LABELS, cross_entropy()),
    "probabilities": (dn.CrossEntropy(), X, PROBABILITIES, cross_entropy()),
    "smoothing": (dn.CrossEntropy(label_smoothing=0.2), X, LABELS, cross_entropy(smoothing=0.2)),
    "class weights": (dn.CrossEntropy(class_weights=CLASS_WEIGHTS), X, LABELS, cross_entropy(CLASS_WEIGHTS)),
    **{
        f"weighted and smoothed {name}": (
            dn.CrossEntropy(class_weights=np.array(CLASS_WEIGHTS), label_smoothing=0.1),
            *data,
            cross_entropy(CLASS_WEIGHTS, 0.1),
        )
        for name, data in {"labels": (X, LABELS), "rows": (X, PROBABILITIES), "pixels": (PIXELS, PIXEL_LABELS)}.items()
    },
    "binary": (dn.BinaryCrossEntropy(), X, BITS, plain(F.binary_cross_entropy_with_logits)),
    "soft binary": (dn.BinaryCrossEntropy(), X, PROBABILITIES, plain(F.binary_cross_entropy_with_logits)),
    "weighted binary": (dn.BinaryCrossEntropy(class_weights=(0.5, 3), label_smoothing=0.2), X, BITS, weighted_binary),
    "own": (LogCosh(), X, VALUES, lambda estimate, target: ((estimate - target).cosh().log(), 1)),
    "own of labels": (Margin(), X, LABELS, lambda estimate, y: ((1 - estimate[range(len(y)), y]) ** 2, 1)),
}
ENDINGS = {dn.CrossEntropy: dn.Softmax, dn.BinaryCrossEntropy: dn.Sigmoid}
every_loss = pytest.mark.parametrize(("loss", "x", "y", "reference"), LOSSES.values(), ids=LOSSES)
every_classifier = pytest.mark.parametrize(
    ("loss", "x", "y"), [pytest.param(*case[:3], id=name) for name, case in LOSSES.items() if type(case[0]) in ENDINGS]
)


def dense(dtype=np.float64, outputs=4):
    return dn.Sequential(dn.Dense(3, outputs)).astype(dtype).initialize(0)


def weighted_mean(losses, counts, weights=None):
    weights = torch.ones_like(losses) if weights is None else tensor(weights)
    weights = weights.reshape(weights.shape + (1,) * (losses.ndim - weights.ndim)).expand(losses.shape)
    return (losses * weights).sum() / (counts * weights).sum()


def fit(cost, x, y, **options):
    settings = {"optimizer": dn.SGD(0.5), "batch_size": ROWS, "epochs": 1, "progress": False}
    return dn.fit(cost, x, y, **settings | options)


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
    expected = F.cross_entropy(tensor(model.output(X)), tensor(LABELS)).item()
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
