"""Digits are kept until they are needed, frozen weights stay, and no loss normalizes twice or reads a dead target."""

import functools

import numpy as np
import pytest
from support.users_code import Formula, X, Y, slopes, train

import distnet as dn

close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
TIMES = 1.7e9 + np.arange(24.0).reshape(12, 2) / 3


def joined(*layers):
    first, second = dn.Input(), dn.Input()
    return dn.Graph((first, second), dn.Sequential(*layers)(dn.Concatenate()(first, second)))


def reloaded(model, folder):
    dn.save(model, folder / "model.safetensors")
    return dn.load(folder / "model.safetensors")


@pytest.mark.parametrize("times", [TIMES, (TIMES * 3).astype(np.int64)], ids=["float", "int"])
def test_timestamps_reach_standardize_whole(times, tmp_path):
    standardize = functools.partial(dn.Standardize.from_data, times)
    for model, x in (
        (dn.Sequential(dn.Flatten(), standardize()), times[..., None]),
        (joined(standardize()), (times[:, :1], times[:, 1:])),
        (dn.Sequential(standardize()).astype(np.float64).astype(np.float32), times),
    ):
        for each in (model, reloaded(model, tmp_path)):
            close([each.output(x), dn.predict(each, x)], [(times - times.mean(0)) / times.std(0)] * 2)


def test_training_keeps_the_timestamps_digits():
    model, x = dn.Sequential(dn.Standardize.from_data(TIMES), dn.Dense(2, 2)), (TIMES - TIMES.mean(0)) / TIMES.std(0)
    expected = np.mean((x @ model.parameters["1.weight"] - x) ** 2)
    close(train(model, TIMES, x, batch_size=12, epochs=1)["loss"], [expected])


def test_float_identifiers_beyond_float32_find_their_rows():
    model, ids = dn.Sequential(dn.Flatten(), dn.Embedding(2**24 + 4, 1)), np.array([[2**24 + 1], [2**24 + 3]])
    np.testing.assert_array_equal(model.output(ids.astype(float)), next(iter(model.parameters.values()))[ids])


def test_what_is_frozen_outlasts_initialize_and_training():
    model = dn.Sequential(dn.Dense(3, 3), dn.BatchNorm(3), dn.Dense(3, 3)).initialize(0)
    train(model)
    before = {name: array.copy() for name, array in (model.parameters.copy() | model.buffers.copy()).items()}
    train(model.freeze("0.weight", "1.*").initialize(1), X + 3)
    after = model.parameters.copy() | model.buffers.copy()
    assert {name for name in before if (before[name] != after[name]).any()} == {"0.bias", "2.weight", "2.bias"}


@pytest.mark.parametrize(
    ("layer", "name", "value"), [(dn.Dense(3, 3), "bias", False), (dn.Embedding(3, 2), "categories", 9)]
)
def test_a_setting_that_the_weights_do_not_fit_is_refused(layer, name, value, tmp_path):
    output = layer.output(x := np.ones((2, 3), int))
    with pytest.raises(ValueError, match=name):
        setattr(layer, name, value)
    np.testing.assert_array_equal(reloaded(layer, tmp_path).output(x), output)


def test_a_subclass_of_a_layer_may_add_a_parameter():
    class Gained(dn.Dense):
        def __init__(self):
            super().__init__(3, 3)
            self.parameters["gain"] = np.full(3, 2, np.float32)

        def compute(self, x):
            return super().compute(x) * self.parameters["gain"]

    assert dn.check_gradients(dn.Cost(Gained(), dn.MSE()), X, Y).errors.keys() == {"weight", "bias", "gain"}


class OpaqueCopy(dn.ParametricFunction):
    def output(self, x):
        return x

    def gradients(self, x, output_gradient):
        return output_gradient, {}


def twice(normalization):
    x = dn.Input()
    return dn.Graph(x, dn.Concatenate()(normalization()(x), normalization()(dn.Dense(3, 1)(x))))


ENDINGS = {
    "Concatenate": (dn.Sigmoid, lambda normalization: [twice(normalization)]),
    "max pooling": (dn.Sigmoid, lambda normalization: [normalization(), dn.MaxPool1D(2)]),
    "a mean of sigmoids": (dn.Sigmoid, lambda normalization: [normalization(), dn.GlobalAveragePool()]),
    "a mean of softmaxes": (dn.Softmax, lambda normalization: [normalization(), dn.AveragePool1D(2)]),
    "Dropout": (dn.Softmax, lambda normalization: [normalization(), dn.Dropout(0.5)]),
    "compute": (dn.Softmax, lambda normalization: [normalization(), Formula(lambda x, _: x[..., ::-1])]),
    "written out": (dn.Sigmoid, lambda _: [Formula(lambda x, w: 0.5 + 0.5 * np.tanh(x * w))]),
}


def cost_of(normalization, layers):
    """Also a batch, and the cross-entropy of the model's outputs as probabilities."""
    model, x = dn.Sequential(dn.Dense(3, 3), *layers).astype(np.float64).initialize(0), X.reshape(3, 2, 3)
    p = model.output(x)
    if normalization is dn.Softmax:
        return dn.Cost(model, dn.CrossEntropy()), x, np.zeros(p.shape[:-1], int), -np.log(p[..., 0]).mean()
    return dn.Cost(model, dn.BinaryCrossEntropy()), x, np.zeros(p.shape), -np.log(1 - p).mean()


@pytest.mark.parametrize("name", ENDINGS)
def test_probabilities_are_not_normalized_again(name):
    normalization, ending = ENDINGS[name]
    cost, x, y, expected = cost_of(normalization, ending(normalization))
    close(cost.value(x, y), expected)


def test_probabilities_behind_an_opaque_layer_must_be_declared():
    cost, x, y, expected = cost_of(dn.Sigmoid, [dn.Sigmoid(), OpaqueCopy()])
    with pytest.raises(ValueError, match="from_logits"):
        cost.value(x, y)
    close(dn.Cost(cost.estimator, cost.loss, from_logits=False).value(x, y), expected)


def test_a_replaced_loss_counts():
    cost = dn.Cost(model := dn.Sequential(dn.Dense(3, 3), dn.Softmax()), dn.CrossEntropy())
    cost.value(X, y := np.eye(3)[X.argmax(1)])
    cost.loss = dn.MAE()
    close(
        [cost.value(X, y), train(cost, y=y, epochs=1, optimizer=dn.SGD(1e-30))["loss"][0]],
        abs(model.output(X) - y).mean(),
    )


def test_add_gradient_takes_a_transposed_view():
    class Transposed(dn.ParametricFunction):
        def __init__(self):
            self.parameters = {"weight": np.arange(9.0).reshape(3, 3) / 9}

        def forward(self, x, context):
            weight = self.parameters["weight"].T
            return x @ weight, lambda gradient: (context.add_gradient(weight, x.T @ gradient), gradient @ weight.T)[1]

    assert dn.check_gradients(dn.Cost(Transposed(), dn.MSE()), X, Y)


def test_the_backward_of_a_max_pool_inside_forward():
    class Pooling(dn.ParametricFunction):
        def __init__(self):
            self.pool = dn.MaxPool1D(2)

        def forward(self, x, context):
            return self.pool.forward(x, context)

    x = X.reshape(1, 6, 3)
    close(Pooling().gradients(x, np.ones((1, 3, 3)))[0], slopes(lambda x: x.reshape(3, 2, 3).max(1).sum(), x))


LABELS = X.argmax(1)
LOSSES = {
    "MSE": (dn.MSE(), Y),
    "MAE": (dn.MAE(), Y),
    "Huber": (dn.Huber(), Y),
    "binary": (dn.BinaryCrossEntropy(), 1.0 * (Y > 0)),
    "labels": (dn.CrossEntropy(class_weights=[1, 2, 3]), LABELS),
    "distributions": (dn.CrossEntropy(), np.eye(3)[LABELS]),
    "function": (lambda estimate, target: (estimate - np.log(target)) ** 2, np.exp(Y)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_target_of_weight_zero_may_hold_anything(name):
    (loss, y), is_kept = LOSSES[name], np.array([True, False] * 3)
    cost, spoiled = dn.Cost(Formula(np.multiply), loss), y.copy()
    spoiled.T[..., ~is_kept] = [np.nan, -np.inf, 1e300] if y.dtype.kind == "f" else [255, -100, 2**62]
    close(cost.value(X, spoiled, sample_weight=1.0 * is_kept), cost.value(X[is_kept], y[is_kept]))
    found, expected = cost.gradients(X, spoiled, sample_weight=1.0 * is_kept), cost.gradients(X[is_kept], y[is_kept])
    close(found["weight"], expected["weight"])
