"""Users' own layers train beside the built-in ones."""

import functools
import threading

import numpy as np
import pytest
from support.closeness import assert_close

import distnet as dn

random = np.random.default_rng(0)
X, Y = random.standard_normal((13, 4)), random.standard_normal((13, 4))


class Gain(dn.ParametricFunction):
    def __init__(self, size):
        self.parameters = {"gain": np.ones(size, np.float32)}

    def output(self, x):
        return x * self.parameters["gain"]

    def gradients(self, x, output_gradient):
        return output_gradient * self.parameters["gain"], {"gain": (output_gradient * x).sum(0)}


class PairedDense(dn.ParametricFunction):
    """Works through a kept reference and a kept view, and scribbles on what it is given."""

    def __init__(self, like):
        self.parameters = {name: array.copy().ravel().reshape(array.shape) for name, array in like.parameters.items()}
        self.kept = {"transposed": [self.parameters["weight"].T], "lock": threading.Lock()}
        self.bias = self.parameters["bias"]

    def output(self, x):
        y = x @ self.kept["transposed"][0].T + self.bias
        x[...] = np.nan
        return y

    def gradients(self, x, output_gradient):
        gradients = {"weight": x.T @ output_gradient, "bias": output_gradient.sum(0)}
        input_gradient = output_gradient @ self.kept["transposed"][0]
        x[...] = output_gradient[...] = np.nan
        return input_gradient, gradients


class ForwardDense(dn.ParametricFunction):
    def __init__(self, like):
        self.parameters = {name: np.asfortranarray(array.copy()) for name, array in like.parameters.items()}

    def forward(self, x, context):
        weight, bias = self.parameters["weight"], self.parameters["bias"]

        def backward(gradient):
            context.add_gradient(weight, x.T @ gradient)
            context.add_gradient(bias, gradient.sum(0))
            return gradient @ weight.T

        return x @ weight + bias, backward


class Holder(dn.ParametricFunction):
    def __init__(self, *layers):
        self.layers = list(layers)

    def forward(self, x, context):
        backwards = []
        for layer in self.layers:
            x, backward = layer.forward(x, context)
            backwards.append(backward)

        def backward_through_all(gradient):
            for backward in reversed(backwards):
                gradient = backward(gradient)
            return gradient

        return x, backward_through_all


def train(model, x=X, y=Y, **options):
    settings = {"optimizer": dn.SGD(0.1, momentum=0.5), "batch_size": 5, "epochs": 3, "progress": False}
    return dn.fit(dn.Cost(model, dn.MSE()), x, y, **settings | options)


def assert_same_arrays(model, expected):
    for arrays, wanted in ((model.parameters, expected.parameters), (model.buffers, expected.buffers)):
        for array, other in zip(arrays.values(), wanted.values(), strict=True):
            assert_close(array, other, floor=1)


def test_the_base_class_derives_forward_from_the_pair_and_the_pair_from_forward():
    dense = dn.Dense(4, 4).astype(np.float64)
    for layer in (ForwardDense(dense), Holder(PairedDense(dense)), dn.Sequential(PairedDense(dense))):
        x, gradient = X.copy(), Y.copy()
        assert_close(layer.output(x), dense.output(X))
        (input_gradient, gradients), expected = layer.gradients(x, gradient), dense.gradients(X, Y)
        for found, wanted in zip(
            (input_gradient, *gradients.values()), (expected[0], *expected[1].values()), strict=True
        ):
            assert_close(found, wanted)
        assert np.array_equal(x, X)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}], ids=str)
@pytest.mark.parametrize("kind", [PairedDense, ForwardDense])
def test_an_own_layer_trains_as_the_built_in_one_does_even_when_used_twice(kind, options):
    models = []
    for wrap in (kind, lambda layer: layer):
        twice, between = wrap(dn.Dense(4, 4).initialize(1)), dn.Dense(4, 4).initialize(2)
        models.append(dn.Sequential(twice, dn.Tanh(), between, dn.Tanh(), twice).astype(np.float64))
        train(models[-1], **options)
    assert_same_arrays(*models)


def test_the_layer_of_the_manual_learns_alone():
    model = Gain(4)
    gain = model.parameters["gain"]
    train(model, y=X * [1, 2, 3, 4], epochs=100, optimizer=dn.SGD(0.5), validation_data=(X, X))
    assert_close(gain, [1, 2, 3, 4])
    assert_close(dn.predict(model, X.tolist()), X * [1, 2, 3, 4])


@pytest.mark.parametrize("declare", [property, functools.cached_property])
def test_parameters_may_be_a_property(declare):
    class Declared(Gain):
        parameters = declare(lambda self: {"gain": self.gain})

        def __init__(self, size):
            self.gain = np.ones(size, np.float32)

    model, expected = (dn.Sequential(kind(4)).astype(np.float64) for kind in (Declared, Gain))
    assert train(model) == train(expected)
    assert np.array_equal(model[0].gain, expected.parameters["0.gain"])


@pytest.mark.parametrize("child", [Gain(4), dn.Dense(4, 4)], ids=repr)
def test_an_own_layer_may_work_in_place_on_what_its_child_took_and_gave(child):
    class Shortcut(Holder):
        def forward(self, x, context):
            y, backward = super().forward(x, context)
            y *= 2
            x += y
            return x, lambda gradient: gradient + backward(2 * gradient)

    assert dn.check_gradients(dn.Cost(dn.Sequential(dn.Dense(4, 4), Shortcut(child)), dn.MSE()), X, Y)


def test_an_own_layer_may_give_whole_numbers():
    class Square(dn.ParametricFunction):
        def output(self, x):
            return x * x

    assert dn.predict(Square(), np.full((5, 1), 200, np.uint8)).tolist() == [[40_000]] * 5


def test_children_are_found_by_attribute_and_see_the_training_mode():
    def layers():
        return dn.Dense(4, 4).initialize(0), dn.BatchNorm(4), dn.Tanh(), dn.Dense(4, 4).initialize(1)

    model, expected = (kind(*layers()).astype(np.float64) for kind in (Holder, dn.Sequential))
    assert list(model.parameters)[:3] == ["layers.0.weight", "layers.0.bias", "layers.1.weight"]
    assert train(model)["loss"] == pytest.approx(train(expected)["loss"], rel=1e-12)
    assert_same_arrays(model, expected)


def test_dropout_in_an_own_layer_draws_a_new_mask_at_each_step_and_none_in_inference():
    model, ones = Holder(Gain(400), dn.Dropout(0.5)), np.ones((5, 400))
    losses = train(model, ones, 0 * ones, optimizer=dn.SGD(1e-30))["loss"]
    assert len(set(losses)) == 3
    assert losses == pytest.approx([2] * 3, abs=0.2)
    assert np.array_equal(model.output(ones), ones)


def test_a_child_is_shared_between_an_own_layer_and_a_built_in_one():
    models = []
    for kind in (Holder, dn.Sequential):
        shared = dn.Dense(4, 4).initialize(0)
        models.append(dn.Sequential(shared, dn.Tanh(), kind(shared), dn.Tanh(), shared).astype(np.float64))
        train(models[-1])
    assert_same_arrays(*models)


def test_a_view_of_a_built_in_parameter_follows_astype_and_training():
    model = Holder(dn.Dense(4, 4))
    model.corner = model.parameters["layers.0.weight"].T[1:, :2]
    train(model.astype(np.float64))
    assert np.array_equal(model.corner, model.parameters["layers.0.weight"].T[1:, :2])


def test_the_context_gives_the_rows_random_numbers_and_sums():
    seen = []

    class Centre(dn.ParametricFunction):
        def __init__(self):
            self.buffers = {"count": np.zeros((), np.int64)}

        def forward(self, x, context):
            if context.training:
                self.buffers["count"] += context.sum(len(x)).astype(int)
                seen.append(context.random(x.shape))
                x = x - context.sum(x.sum(0)) / context.rows
                assert abs(x.sum(0)).max() < 1e-5
            return x, lambda gradient: gradient

    model = dn.Sequential(Centre(), dn.Dense(4, 4))
    train(model)
    assert model.buffers["0.count"] == 3 * 13
    assert len(np.unique(np.concatenate(seen))) == 3 * X.size


def test_training_respects_an_own_update():
    class Positive(Gain):
        def update(self, steps):
            super().update(steps)
            self.parameters["gain"] = np.maximum(self.parameters["gain"], 0.25)

    for wrap in (lambda layer: layer, dn.Sequential, Holder):
        model, expected = wrap(Positive(4)).astype(np.float64), np.ones(4)
        for _ in range(9):
            expected = np.maximum(expected - 0.5 * (X * (X * expected - X * [-1, 2, -1, 2])).mean(0) / 2, 0.25)
        train(model, y=X * [-1, 2, -1, 2], optimizer=dn.SGD(0.5), batch_size=13, epochs=9)
        assert_close(*model.parameters.values(), expected)
        assert expected.min() == 0.25


def test_a_subclass_of_a_built_in_layer_keeps_its_update_and_its_output():
    class Clipped(dn.Dense):
        def update(self, steps):
            super().update(steps)
            np.clip(self.parameters["weight"], -0.1, 0.1, out=self.parameters["weight"])

    class Doubled(dn.Dense):
        def output(self, x):
            return 2 * super().output(x)

        def gradients(self, x, output_gradient):
            return super().gradients(x, 2 * output_gradient)

    model = dn.Sequential(Clipped(4, 4), Doubled(4, 4), dn.Tanh())
    train(model)
    assert abs(model.parameters["0.weight"]).max() == np.float32(0.1)
    assert_close(
        model.output(X), np.tanh(2 * model[0].output(X) @ model.parameters["1.weight"] + 2 * model.parameters["1.bias"])
    )
    assert dn.check_gradients(dn.Cost(model, dn.MSE()), X, Y)


def test_each_array_of_a_tuple_keeps_its_type():
    seen = set()

    class Offsets(dn.ParametricFunction):
        def __init__(self):
            self.parameters = {"table": np.zeros((3, 4), np.float32)}

        def output(self, x):
            seen.add(tuple(array.dtype.name for array in x))
            return self.parameters["table"][x[0]] + x[1]

        def gradients(self, x, output_gradient):
            np.add.at(table := np.zeros((3, 4)), x[0], output_gradient)
            return (None, output_gradient), {"table": table}

    model, x = Offsets(), (np.arange(13, dtype=np.int16) % 3, X)
    train(model, x, y := X + x[0][:, None], optimizer=dn.SGD(2.0), epochs=40, validation_data=(x, X))
    assert_close(dn.predict(model, x), y)
    assert seen == {("int64", "float64")}


def test_initialize_takes_training_out_of_an_own_layer():
    class Drawn(Gain):
        def draw(self, random):
            self.parameters["gain"] = random.uniform(2, 3, 4)

    model = dn.Sequential(Gain(4), Drawn(4)).initialize(5)
    before = model.output(X)
    train(model)
    assert np.array_equal(model.initialize(5).output(X), before)
    assert model.parameters["1.gain"].min() > 2


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"gradients": lambda self, x, dy: dy}, r"must return \(input_gradient, \{name: gradient\}\)"),
        ({"gradients": lambda self, x, dy: (dy, {})}, "no gradient for .'gain'"),
        ({"gradients": lambda self, x, dy: (dy, {"gain": dy[0], "gian": dy[0]})}, "'gian', which is no parameter"),
        ({"gradients": lambda self, x, dy: (dy, {"gain": dy})}, r"shape \(4,\) got a gradient of shape \(5, 4\)"),
        ({"gradients": lambda self, x, dy: (dy[0], {"gain": dy[0]})}, r"layer 1, Wrong.*input gradient of shape"),
        ({"gradients": lambda self, x, dy: (None, {"gain": dy[0]})}, "input gradient of shape"),
        ({"output": lambda self, x: x.sum(0)}, "must keep the batch axis"),
        ({"forward": lambda self, x, context: x}, r"must return \(output, backward\)"),
        ({"gradients": dn.ParametricFunction.gradients}, "must define compute, or output and gradients, or forward"),
    ],
)
def test_a_mistake_in_an_own_layer_is_named_before_any_weight_changes(members, words):
    model = dn.Sequential(dn.Dense(4, 4), type("Wrong", (Gain,), members)(4))
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=words):
        train(model)
    assert not model.parameters["0.bias"].any()


@pytest.mark.parametrize("value", [[1.0, 2.0], np.ones(2, int), 1.0], ids=repr)
def test_a_parameter_must_be_an_array_of_floats(value):
    with pytest.raises(TypeError, match="'gain' must be a float32 or float64 NumPy array"):
        Gain(2).parameters = {"gain": value}


def test_a_parameter_may_be_a_single_number(tmp_path):
    class Scale(Gain):
        def gradients(self, x, output_gradient):
            return output_gradient * self.parameters["gain"], {"gain": (output_gradient * x).sum()}

    model = dn.Sequential(Scale(()))
    assert dn.check_gradients(dn.Cost(model, dn.MSE()), X, Y)
    train(model, y=3 * X, epochs=30, checkpoint=tmp_path)
    assert dn.load(tmp_path, dn.Sequential(Scale(()))).parameters["0.gain"] == pytest.approx(3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_check_gradients_passes_right_layers_and_leaves_the_model_alone(dtype):
    own = PairedDense(dn.Dense(4, 4))
    model = dn.Sequential(own, dn.BatchNorm(4), dn.Dropout(0.3), Gain(4), dn.Tanh()).astype(dtype)
    arrays, before = [*model.parameters.values(), *model.buffers.values()], model.output(X)
    assert dn.check_gradients(dn.Cost(model, dn.MSE()), X, Y).error < 1e-5
    assert all(a is b for a, b in zip(arrays, [*model.parameters.values(), *model.buffers.values()], strict=True))
    assert np.shares_memory(own.kept["transposed"][0], arrays[0])
    assert np.array_equal(model.output(X), before)


def test_check_gradients_accepts_a_relu_at_its_kink():
    model = dn.Sequential(dn.Dense(4, 2), dn.ReLU(), dn.Dense(2, 3), dn.ReLU(), dn.Dense(3, 4)).initialize(0)
    assert (model[:3].output(X) == 0).all(1).any()
    assert dn.check_gradients(dn.Cost(model, dn.MSE()), X, Y)


@pytest.mark.parametrize(
    ("factors", "worst"), [((1, 1.001), "1.gain"), ((1, 0), "1.gain"), ((1, np.nan), "1.gain"), ((-1, 1), "0.")]
)
def test_check_gradients_names_the_worst_parameter(factors, worst):
    class Wrong(Gain):
        def gradients(self, x, output_gradient):
            input_gradient, gradients = super().gradients(x, output_gradient)
            return factors[0] * input_gradient, {"gain": factors[1] * gradients["gain"]}

    check = dn.check_gradients(dn.Cost(dn.Sequential(dn.Dense(4, 4), Wrong(4), dn.Dense(4, 4)), dn.MSE()), X, Y)
    assert not check
    assert check.parameter.startswith(worst)
    assert f"DO NOT agree: the worst parameter is '{worst}" in repr(check)
