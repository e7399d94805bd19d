"""The layers for sequences, fields and graphs: files, derivatives, padding, memory and mistakes."""

import numpy as np
import pytest
from support.closeness import assert_close
from support.problems import arrays_of, assert_identical, fit
from support.scientific_layers import CASES, formula

import distnet as dn
from distnet.core.arrays import members
from distnet.tensor.graph import ordered

RANDOM = np.random.default_rng(0)


class Traced(Exception):
    """Ends a call whose graph is all that a test needs."""


@pytest.mark.parametrize("name", CASES)
def test_a_file_holds_the_layer(name, tmp_path):
    model, x = CASES[name].model(), CASES[name].batch()
    dn.save(model, tmp_path / "model.safetensors")
    loaded = dn.load(tmp_path / "model.safetensors")
    assert repr(loaded) == repr(model)
    for found, expected in zip(members(loaded.output(x)), members(model.output(x)), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", CASES)
def test_onnxruntime_gives_the_same_output(name, tmp_path):
    import onnxruntime

    model, arrays = CASES[name].model(np.float32), members(CASES[name].batch(5))
    arrays = [x.astype(np.float32) if x.dtype.kind != "i" else x for x in arrays]
    shapes = [x.shape[1:] for x in arrays]
    dn.export_onnx(model, tmp_path / "model.onnx", shapes if len(arrays) > 1 else shapes[0])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    outputs = session.run(None, {given.name: x for given, x in zip(session.get_inputs(), arrays, strict=True)})
    for found, expected in zip(outputs, members(model(*arrays)), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize(
    "name", ["attention by blocks", "GRU", "SpectralConv 2D", "ConvTranspose1D", "GroupNorm", "averaged messages"]
)
def test_training_differentiates_a_derivative(name):
    def slopes(model, x):
        return dn.derivative(np.sin(members(model(x))[0]), members(x)[0]) ** 2

    assert dn.check_gradients(dn.Objective(CASES[name].model(), slopes), CASES[name].batch(2), None)


def test_a_run_resumes(tmp_path):
    def trained(**settings):
        x = dn.Input()
        outputs = dn.LSTM(4, 4, return_state=True)(dn.TransformerBlock(4, 2, 6, dropout=0.2)(x * np.arange(4)))[0]
        model = dn.Graph(x, dn.SpectralConv(4, 2, 3)(outputs)[:, -1] / 2).initialize(0)
        fit(model, (series, series[:, 0, 0] > 0), batch_size=3, **settings)
        return arrays_of(model)

    series = RANDOM.normal(size=(6, 7, 4))
    trained(epochs=1, checkpoint=tmp_path)
    assert_identical(trained(epochs=2, checkpoint=tmp_path), trained(epochs=2))


def test_a_step_with_nothing_to_attend_to_gives_the_bias_and_no_gradient():
    layer, (x, source, mask) = (
        CASES["attention to a padded source"].model(),
        CASES["attention to a padded source"].batch(),
    )
    mask[1] = False
    source[~mask] = np.nan
    output = layer.output((x, source, mask))
    assert_close(output[1], np.broadcast_to(layer.parameters["output.bias"], (7, 4)))
    (by_x, by_source, _), by_name = layer.gradients((x, source, mask), np.ones_like(output))
    assert not by_x[1].any() and not by_source[~mask].any() and by_x[0].any()
    assert all(np.isfinite(gradient).all() for gradient in (by_x, by_source, *by_name.values()))


def test_padding_anywhere_is_skipped_and_a_carried_state_goes_on():
    layer, x = dn.LSTM(4, 3, return_state=True).astype(np.float64), RANDOM.normal(size=(2, 6, 4))
    whole, last = layer.output(x)
    spaced, mask = np.full((2, 6, 4), np.nan), np.tile([0, 1, 0, 1, 1, 0], (2, 1))
    spaced[:, [1, 3, 4]] = x[:, :3]
    first, state = layer.output((spaced, mask))
    assert not first[mask == 0].any()
    second, state = layer.output((x[:, 3:], state))
    assert_close(np.concatenate([first[:, [1, 3, 4]], second], 1), whole)
    assert_close(state, last)


@pytest.mark.parametrize("causal", [False, True])
def test_training_attention_takes_memory_in_proportion_to_the_length(causal):
    def largest_value(length):
        def measured(model, x):
            loss = model(x) ** 2
            gradients = dn.derivative(loss, (x, *model.parameters.values()))
            sizes.append(max(node.size for node in ordered([each.node for each in gradients])))
            raise Traced

        sizes = []
        with pytest.raises(Traced):
            dn.Objective(dn.Attention(8, 2, causal, dropout=0.1), measured).value(
                np.zeros((1, length, 8)), training=True
            )
        return sizes[0]

    assert largest_value(8192) <= 4.1 * largest_value(2048) < 2048**2


def test_a_fourier_layer_gives_the_same_function_on_a_finer_grid():
    def field(points):
        y, x = np.meshgrid(*[np.arange(points) * 2 * np.pi / points] * 2, indexing="ij")
        return np.stack([np.sin(x - y), np.cos(2 * x) + 1], -1)[None]

    layer = dn.SpectralConv(2, 3, (2, 3)).astype(np.float64)
    assert_close(layer.output(field(21))[:, ::3, ::3], layer.output(field(7)))


def test_arithmetic_in_a_graph_is_numpys():
    case = CASES["arithmetic in a graph"]
    assert_close(case.model().output(case.batch()), formula(*case.batch()))


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("start", [1_700_000_001, [1_700_000_001]])
def test_arithmetic_in_a_graph_gets_timestamps_unrounded(start, dtype):
    x = dn.Input()
    elapsed = dn.Graph(x, x[:, :1] - start).output(np.array([[1_700_000_004, 0]], dtype))
    np.testing.assert_array_equal(elapsed, np.float32([[3]]), strict=True)


def test_metrics_leave_out_ignored_labels():
    logits, labels = RANDOM.normal(size=(6, 5, 3)), RANDOM.integers(-1, 3, (6, 5))
    labels[2] = -1
    cost = dn.Cost(dn.Identity(), dn.CrossEntropy(ignored_label=-1))
    scores = dn.evaluate(cost, logits, labels, metrics=["confusion_matrix"])
    assert scores["accuracy"] == pytest.approx((logits.argmax(-1) == labels)[labels >= 0].mean())
    assert scores["confusion_matrix"].sum() == (labels >= 0).sum()


def test_metrics_get_a_gaussians_means():
    estimate, y = RANDOM.normal(size=(9, 2)), RANDOM.normal(size=9)
    scores = dn.evaluate(dn.Cost(dn.Identity(), dn.GaussianLikelihood()), estimate, y, metrics=["mae"])
    assert scores["mae"] == pytest.approx(abs(estimate[:, 0] - y).mean(), rel=1e-5)


def test_a_saved_model_gives_targets_in_their_own_units(tmp_path):
    x = RANDOM.normal(size=(64, 2))
    y = x * [1e-3, 1e3] + [5, -2e4]
    scaler, network = dn.Standardize.from_data(y), dn.Dense(2, 2)
    fit(network, (x, scaler(y)), loss=dn.MSE(), optimizer=dn.SGD(0.5), batch_size=64, epochs=40)
    dn.save(dn.Sequential(network, scaler.inverse()), tmp_path / "model.safetensors")
    assert (abs(dn.load(tmp_path / "model.safetensors").output(x) - y) < 1e-2 * y.std(0)).all()
    assert dn.Unstandardize.from_data(y[:, 1]).buffers["scale"] == pytest.approx(y[:, 1].std())


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("dn.Attention(6, 4)", "multiple of heads"),
        ("dn.Attention(6, 2, rotary=True)", "must be even"),
        ("dn.TransformerBlock(4, 2, 8, norm='batch')", "'layer', 'rms'"),
        ("dn.Attention(4, 2)(zeros(2, 5, 3))", r"\(batch, length, 4\)"),
        ("dn.Attention(4, 2)(zeros(2, 0, 4))", "at least one step"),
        ("dn.Attention(4, 2)(zeros(2, 5, 4), zeros(2, 4))", "each of the 5 steps"),
        ("dn.Attention(4, 2)(zeros(2, 5, 4), zeros(2, 5) - np.inf)", "1 at real steps"),
        ("dn.Attention(4, 2)(zeros(2, 5, 4), zeros(2, 5, 5))", r"second sequence \(batch, length, 4\)"),
        ("dn.TransformerBlock(4, 2, 8)(zeros(2, 5, 4), zeros(2, 5, 4))", "alone or with a mask"),
        ("dn.LSTM(4, 3)(zeros(2, 5, 4), zeros(2, 1, 3))", r"state of shape \(batch, 2, 3\)"),
        ("dn.LearnedPositions(4, 3)(zeros(2, 5, 3))", "at most 4 steps"),
        ("dn.SpectralConv(2, 2, (1, 1, 1, 1))", "1 to 3 axes"),
        ("dn.SpectralConv(2, 2, (4, 4))(zeros(1, 7, 8, 2))", r"grid of at least \(8, 6\)"),
        ("dn.SpectralConv(2, 2, (4, 4))(zeros(1, 8, 5, 2))", r"grid of at least \(8, 6\)"),
        ("dn.SpectralConv(2, 2, 4)(zeros(1, 8, 8, 2))", "an axis for each of its modes"),
        ("dn.Conv2D(4, 6, 3, groups=4)", "must divide"),
        ("dn.Conv2D(4, 6, 3, padding='causal')", "'valid', 'same', not"),
        ("dn.Conv2D(4, 6, 3, padding_mode='circular')", "no padding to fill"),
        ("dn.Conv2D(4, 6, 3, padding=1, padding_mode=['circular'])", "one name or 2"),
        ("dn.Conv1D(4, 6, 3, padding='causal', padding_mode='circular')", "later steps"),
        ("dn.ConvTranspose1D(4, 6, 3, output_padding=1)", "less than the stride"),
        ("dn.ConvTranspose1D(4, 6, 3, padding=2)(zeros(1, 2, 4))", "crop the whole output"),
        ("dn.GroupNorm(3, 4)", "must divide"),
        ("dn.Pad(2)", "an entry for each axis"),
        ("dn.MessagePassing(dn.Dense(4, 2))(zeros(1, 3, 2), zeros(1, 2, 5))", r"edges \(batch, edges, 2\)"),
        ("dn.MessagePassing(dn.Dense(4, 2))(zeros(1, 3, 2), zeros(1, 5, 2) + 3)", "nodes 0 to 2.* but got 3"),
        ("x[1:]", "stays whole"),
        ("x[:, 0, :, [1, 2]]", "two steps"),
        ("x.sum()", "keeps the batch axis"),
        ("x + 'one'", "finite real numbers"),
        ("[*x]", r"value\[0\]"),
        ("np.sort(x)", "a layer of your own"),
        ("dn.Graph(x, x[0])(zeros(2, 3))", r"value\[:, 0\]"),
        ("dn.Graph(x, x[:, 3])(zeros(2, 3))", "out of bounds"),
        ("dn.Graph(x, x[..., 0])(zeros(2))", "2 axes or more"),
        ("dn.Graph(x, x.mean(-2))(zeros(2, 3))", "after the batch axis"),
        ("dn.Graph(x, x - x[:, 0])(zeros(3, 3))", "of one shape"),
        ("dn.Graph(x, x * np.ones((2, 3)))(zeros(2, 3))", "broadcast with its constant"),
        ("dn.Cost(dn.Dense(3, 3), dn.GaussianLikelihood()).value(zeros(2, 3), zeros(2, 3))", "twice as long"),
        ("dn.Cost(dn.Dense(3, 3), dn.CrossEntropy(ignored_label=-1)).value(zeros(2, 3), [-1, -2])", "-2 is out of"),
    ],
)
def test_a_mistake_is_named(call, complaint):
    with pytest.raises((ValueError, TypeError, IndexError), match=complaint):
        eval(call, {"dn": dn, "np": np, "x": dn.Input(), "zeros": lambda *shape: np.zeros(shape)})
