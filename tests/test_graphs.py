"""Graphs, their summaries and shape errors, starting weights, and what the table of layers leaves out."""

import copy
import pickle
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.closeness import assert_close

import distnet as dn

random = np.random.default_rng(0)
X, Y = random.standard_normal((12, 4)), random.standard_normal((12, 2))


def train(model, x=X, y=Y, optimizer=None, **options):
    settings = {"optimizer": optimizer or dn.AdamW(0.01), "batch_size": 5, "epochs": 2, "progress": False}
    return dn.fit(dn.Cost(model, dn.MSE()), x, y, **settings | options)


def test_a_graph_may_have_several_outputs_and_an_unused_input():
    x, unused, layer = dn.Input(), dn.Input(), dn.Dense(4, 2)
    hidden = layer(x)
    model = dn.Graph((x, unused), (hidden, dn.ReLU()(hidden))).astype(np.float64)
    first, second = model.output((X, Y))
    assert np.array_equal(first, layer.output(X))
    assert np.array_equal(second, np.maximum(first, 0))
    (by_x, by_unused), _ = model.gradients((X, Y), (Y, Y))
    assert_close(by_x, (Y + Y * (first > 0)) @ layer.parameters["weight"].T)
    assert np.array_equal(by_unused, np.zeros_like(Y))
    with pytest.raises(dn.ShapeError, match="2 outputs, but there are 1 arrays of targets"):
        train(model, (X, Y))


def test_ids_and_floats_train_together_and_ids_keep_every_digit():
    ids, floats, count = dn.Input(), dn.Input(), (1 << 24) + 2
    table = dn.Embedding(count, 1)
    model = dn.Graph((ids, floats), dn.Dense(5, 2)(dn.Concatenate()(table(ids), floats)))
    before = table.parameters["weight"][-2:].copy()
    train(model, (np.full(12, count - 1), X), optimizer=dn.SGD(), epochs=1)  # float32 would round this id down
    assert (table.parameters["weight"][-2:] != before).ravel().tolist() == [False, True]


def test_parameters_are_named_by_place_and_are_the_live_arrays():
    model = dn.Sequential(dn.Dense(4, 3), dn.ReLU(), dn.Sequential(dn.BatchNorm(3), dn.Dense(3, 2, bias=False)))
    assert list(model.parameters) == ["0.weight", "0.bias", "2.0.weight", "2.0.bias", "2.1.weight"]
    assert list(model.buffers) == ["2.0.running_mean", "2.0.running_variance"]
    weight = model.parameters["2.1.weight"]
    assert model.output(X).any()
    model.parameters["2.1.weight"] = np.zeros((3, 2))
    assert not model.output(X).any()
    model.update({"2.1.weight": np.ones((3, 2))})
    assert (weight == -1).all()
    train(model)
    assert weight is model[2][1].parameters["weight"]
    assert (weight != -1).all()


@pytest.mark.parametrize(
    ("steps", "error"), [({"9.weight": 1}, KeyError), ({"0.weight": np.ones((1, 2))}, dn.ShapeError)], ids=str
)
def test_a_bad_update_changes_nothing(steps, error):
    model = dn.Sequential(dn.Dense(4, 2))
    with pytest.raises(error):
        model.update({"0.bias": np.ones(2), **steps})
    assert not model.parameters["0.bias"].any()


def test_initialize_follows_the_seed_alone_and_resets_running_statistics():
    def build():
        return dn.Sequential(dn.Dense(4, 4), dn.Dense(4, 4), dn.BatchNorm(4), dn.Dense(4, 2))

    fresh, trained = build().initialize(3), build()
    train(trained)
    assert trained.initialize(seed=3) is trained
    np.testing.assert_equal({**trained.parameters, **trained.buffers}, {**fresh.parameters, **fresh.buffers})
    assert not np.array_equal(fresh.parameters["0.weight"], fresh.parameters["1.weight"])
    assert not np.array_equal(fresh.parameters["0.weight"], build().initialize(4).parameters["0.weight"])
    assert np.array_equal(build().astype(np.float64).initialize(3).parameters["0.weight"], fresh.parameters["0.weight"])


@pytest.mark.parametrize("activation", [dn.ReLU, dn.LeakyReLU, dn.Tanh, dn.Identity])
def test_starting_weights_carry_a_signal_through_twenty_layers(activation):
    dense = dn.Sequential(*(layer for _ in range(20) for layer in (dn.Dense(256, 256), activation())))
    images = dn.Sequential(*(layer for _ in range(8) for layer in (dn.Conv2D(32, 32, 3), activation())))
    assert 0.1 < dense.initialize(0).output(random.standard_normal((50, 256))).std() < 3
    assert 0.1 < images.initialize(0).output(random.standard_normal((4, 20, 20, 32))).std() < 3


def test_astype_changes_every_array_and_refuses_other_types():
    model = dn.Sequential(dn.Dense(4, 3), dn.BatchNorm(3))
    assert model.output(X).dtype == np.float32
    assert model.astype("float64") is model
    assert {array.dtype.name for array in (*model.parameters.values(), *model.buffers.values())} == {"float64"}
    assert model.output(X.astype(np.float32)).dtype == np.float64
    with pytest.raises(ValueError, match="float32 or float64, not float16"):
        model.astype(np.float16)
    with pytest.raises(ValueError, match="mixes float32 and float64"):
        dn.Sequential(model, dn.Dense(3, 1)).output(X)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_is_independent(duplicate):
    model = dn.Sequential(dn.Dense(4, 3), dn.Tanh(), dn.Dense(3, 2))
    before, other = model.output(X), duplicate(model)
    train(other)
    assert np.array_equal(model.output(X), before)
    train(model)
    assert np.array_equal(model.output(X), other.output(X))


def test_a_changed_setting_takes_effect():
    layer = dn.LeakyReLU(0.5)
    assert layer.output([[-2.0]]) == -1
    layer.slope = 0.25
    assert layer.output([[-2.0]]) == -0.5


def test_assigning_an_attribute_cannot_be_mistaken_for_setting_a_parameter():
    with pytest.raises(AttributeError, match=r"parameters\['weight'\] = values"):
        dn.Dense(4, 4).weight = np.eye(4)


def test_threads_may_share_a_model():
    model = dn.Sequential(dn.Dense(4, 300), dn.Tanh(), dn.Dense(300, 2))
    batches = [random.standard_normal((200 + index % 3, 4)) for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.output, batches))
    assert all(map(np.array_equal, results, map(model.output, batches), strict=True))


def test_parameters_can_thaw_between_calls_with_one_optimizer():
    model, optimizer = dn.Sequential(dn.Dense(4, 3), dn.Dense(3, 2)).freeze("0.weight"), dn.Adam()
    before = model.parameters["0.weight"].copy()
    train(model, optimizer=optimizer)
    assert np.array_equal(model.parameters["0.weight"], before)
    train(model.unfreeze(), optimizer=optimizer)
    assert (model.parameters["0.weight"] != before).all()


def test_summary_prints_shapes_and_counts(capsys):
    shared = dn.Dense(6, 6)
    model = dn.Sequential(dn.Conv2D(3, 6, 3), dn.GlobalAveragePool(), dn.Residual(shared, shared)).freeze("0.bias")
    table = dn.summary(model, (8, 9, 3))
    assert capsys.readouterr().out == table + "\n"
    assert [re.split(r"\s\s+", line) for line in table.splitlines()[1:]] == [
        ["0", "Conv2D", "(batch, 6, 7, 6)", "168"],
        ["1", "GlobalAveragePool", "(batch, 6)", "0"],
        ["2.0", "Dense", "(batch, 6)", "42"],
        ["2.1", "Dense", "(batch, 6)", "shared"],
        ["2", "Residual", "(batch, 6)", "0"],
        ["210 parameters in float32, 204 of them trained"],
    ]


def test_summary_takes_a_shape_for_each_input():
    ids, floats = dn.Input(), dn.Input()
    model = dn.Graph((ids, floats), dn.Concatenate()(dn.Embedding(9, 2)(ids), floats))
    assert "(batch, 5)" in dn.summary(model, [(), (3,)])


@pytest.mark.parametrize(
    ("model", "shape", "words"),
    [
        (dn.Sequential(dn.Dense(4, 3), dn.ReLU(), dn.Dense(5, 2)), (1, 4), ["layer 2,", "(batch, 5)", "(batch, 3)"]),
        (
            dn.Sequential(dn.Identity(), dn.Sequential(dn.Dense(3, 2))),
            (1, 4),
            ["layer 1.0,", "(batch, 3)", "(batch, 4)"],
        ),
        (dn.Dense(1, 2), (1,), ["Dense", "(batch, 1)", "(batch,)"]),
        (dn.Conv2D(3, 4, 3), (1, 3, 8, 8), ["Conv2D", "(batch, height, width, 3)", "(batch, 3, 8, 8)"]),
        (dn.Conv2D(1, 4, 3), (1, 8, 8), ["Conv2D", "(batch, height, width, 1)", "(batch, 8, 8)"]),
        (dn.Conv2D(1, 4, 3, dilation=2), (1, 4, 9, 1), ["Conv2D", "(5, 5)", "(batch, 4, 9, 1)"]),
        (dn.Sequential(dn.Conv2D(1, 4, 3), dn.ReLU(), dn.MaxPool2D()), (1, 3, 3, 1), ["layer 2,", "(batch, 1, 1, 4)"]),
        (dn.BatchNorm(3), (1, 4), ["BatchNorm", "(batch, 3)", "(batch, 4)"]),
        (dn.Reshape(3, -1), (1, 4), ["Reshape", "(3, -1)", "(batch, 4)"]),
        (dn.Residual(dn.Dense(4, 1)), (1, 4), ["Residual", "shortcut=", "(batch, 1)", "(batch, 4)"]),
        (dn.Add(), (1, 4), ["Add", "two or more", "(batch, 4)"]),
    ],
)
def test_a_shape_error_names_the_layer_and_both_shapes(model, shape, words):
    with pytest.raises(dn.ShapeError) as error:
        model.output(np.zeros(shape))
    assert [word for word in words if word not in str(error.value)] == []


@pytest.mark.parametrize("layer", [dn.Add(), dn.Multiply(), dn.Concatenate(), dn.Dense(4, 2)], ids=repr)
def test_inputs_that_do_not_belong_together_are_refused(layer):
    with pytest.raises(dn.ShapeError, match=r"\(2, 4\), \(2, 3, 4\)"):
        layer.output((np.zeros((2, 4)), np.zeros((2, 3, 4))))
    with pytest.raises(ValueError, match="row counts"):
        layer.output((np.zeros((2, 4)), np.zeros((1, 4))))


@pytest.mark.parametrize("ids", [[3], [-1], [0.5], [np.nan]], ids=str)
def test_an_embedding_refuses_what_is_not_one_of_its_ids(ids):
    layer = dn.Embedding(3, 2)
    layer.output(np.zeros_like(ids))
    with pytest.raises(ValueError, match=f"from 0 to 2, but got {ids[0]}"):
        layer.output(ids)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("Dense(0, 2)", "inputs must be at least 1"),
        ("Dense(4, 2.5)", "outputs must be a whole number"),
        ("Dense(4, 2, 'relu')", "bias must be True or False"),
        ("Conv2D(1, 2, (3, 3, 3))", "kernel_size must be one whole number or 2"),
        ("Conv2D(1, 2, 3, stride=0)", "stride must be at least 1"),
        ("Conv1D(1, 2, 3, padding='full')", "padding must be one of 'valid', 'same'"),
        ("Conv1D(1, 2, 3, padding=-1)", "padding must be at least 0"),
        ("Conv2D(1, 2, 3, dilation=0)", "dilation must be at least 1"),
        ("MaxPool2D(0)", "size must be at least 1"),
        ("MaxPool2D(2, padding=2)", "at most half"),
        ("Upsample2D(1.5)", "size must be a whole number"),
        ("Dropout(1)", "rate must be a finite number at least 0 and below 1"),
        ("Dropout(float('nan'))", "rate must be a finite number"),
        ("BatchNorm(3, momentum=2)", "momentum must be"),
        ("LayerNorm(3, epsilon=0)", "epsilon must be"),
        ("Embedding(0, 3)", "categories must be at least 1"),
        ("LeakyReLU(-1)", "slope must be"),
        ("Reshape(-1, -1)", "at most one -1"),
        ("Concatenate(0)", "batch axis"),
        ("Standardize([0, 0], [1, 0])", "scale above 0"),
        ("Standardize([0, 0], [1])", "one value for each channel"),
        ("Standardize.from_data([[1.0], [float('nan')]])", "holds NaN or infinity"),
        ("Sequential()", "at least one layer"),
        ("Sequential(Dense(2, 2), ReLU)", "layer 1 of Sequential is the class ReLU; call it"),
        ("Sequential(abs)", "must be a dn.ParametricFunction"),
        ("Graph(Input(), ReLU()(Input()))", "not among the Graph's inputs"),
        ("Graph(Input(), ReLU())", "results of calling layers"),
        ("Add()(Input(), 1)", "nothing else"),
        ("Dense(2, 2).freeze('0.*')", "matches no parameter; the model has weight, bias"),
        ("Dense(2, 2).freeze(['weight'])", "names or globs"),
        ("Dense(2, 2).initialize(-1)", "seed must be at least 0"),
        ("summary(Dense(2, 2), (None, 2))", "each size in input_shape"),
    ],
)
def test_bad_arguments_fail_at_once_with_the_reason(call, words):
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        eval(call, {name: getattr(dn, name) for name in dn.__all__})


class Watch(dn.ParametricFunction):
    """Keeps what passes it in training, in both directions."""

    def __init__(self):
        self.inputs, self.output_gradients = [], []

    def forward(self, x, context):
        self.inputs += [x] * context.training
        return x, lambda gradient: self.output_gradients.append(gradient) or gradient


def test_dropout_masks_differ_by_row_step_layer_and_seed_and_the_gradient_uses_the_same():
    def masks(seed):
        watches = [Watch() for _ in range(3)]
        layers = dn.Dense(1, 500), watches[0], dn.Dropout(0.25), watches[1], dn.Dropout(0.25), watches[2]
        model, ones = dn.Sequential(*layers).initialize(0), np.ones((40, 1))
        train(model, ones, np.full((40, 500), 9), batch_size=40, seed=seed)
        before, once, twice = (np.array(watch.inputs) for watch in watches)
        assert_close(once, before * (once != 0) / 0.75)
        gradients = [np.array(watch.output_gradients) for watch in watches]
        assert_close(gradients[0], gradients[2] * (twice != 0) / 0.75**2)
        assert np.array_equal(model.output(ones), model[0].output(ones))
        return once != 0, twice != 0

    first, both = masks(0)
    assert first.mean() == pytest.approx(0.75, abs=0.01)
    for together in (both, first[0] & first[1], first[:, 1:] & first[:, :-1], first & masks(1)[0]):
        assert together.mean() == pytest.approx(0.75**2, abs=0.015)
    assert np.array_equal(first, masks(0)[0])


def test_batch_norm_survives_a_last_batch_of_one_row():
    model = dn.Sequential(dn.Dense(4, 2), dn.BatchNorm(2))
    assert np.isfinite(train(model, batch_size=11)["loss"]).all()
    assert (model.buffers["1.running_variance"] > 0).all()


def test_standardize_measures_the_data_and_outlasts_initialize():
    x = random.standard_normal((300_000, 4)) * [1, 1e-3, 50, 0] + [0, 1e6, -3, 7]
    model = dn.Sequential(dn.Standardize.from_data(x)).astype(np.float64).initialize(1)
    np.testing.assert_allclose(model.buffers["0.mean"], x.astype(np.longdouble).mean(0), rtol=1e-9)
    np.testing.assert_allclose(model.output(x).std(0), [1, 1, 1, 0], atol=1e-9)


def test_convolution_never_holds_a_batch_of_patches():
    x, model = np.zeros((16, 48, 48, 8), np.float32), dn.Sequential(*(dn.Conv2D(8, 8, 9, padding=4) for _ in range(2)))
    train(model, x[:1], x[:1])  # compiles
    tracemalloc.start()
    train(model, x, x, batch_size=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes < peak < 20 * x.nbytes  # the patches of one layer would be 81 times the images
