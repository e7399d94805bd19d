import copy

import numpy as np
import onnx
import pytest
from support.scientific_layers import KINDS

import distnet as dn
from distnet.core.layer import Layer


def gated():
    x = dn.Input()
    gate = dn.Reshape(1, 1, 3)(dn.Sigmoid()(dn.GlobalAveragePool()(x)))
    return dn.Graph(x, dn.Multiply()(x, gate, x))


def two_outputs_and_a_shared_layer():
    x, shared = dn.Input(), dn.Dense(4, 4)
    once = shared(x)
    return dn.Graph(x, (dn.Concatenate()(shared(dn.Tanh()(once)), x), dn.Add()(x, once, once), x))


def joined_along_rows():
    x = dn.Input()
    return dn.Graph(x, dn.Concatenate(1)(x, dn.MaxPool1D(2)(x)))


ELEMENTWISE = [dn.Identity, dn.ReLU, dn.Tanh, dn.Sigmoid, dn.GELU, dn.SiLU, dn.Softplus, dn.Softmax, dn.Dropout]
CASES = [
    *((kind(), (3, 5)) for kind in ELEMENTWISE),
    (dn.LeakyReLU(0.2), (5,)),
    (dn.Dense(5, 3), (5,)),
    (dn.Dense(5, 3, bias=False), (2, 4, 5)),
    (dn.Conv1D(2, 3, 4, stride=2, padding="same"), (9, 2)),
    (dn.Conv1D(2, 3, 3, dilation=2, padding=1, bias=False), (9, 2)),
    (dn.Conv2D(2, 3, (2, 3)), (5, 6, 2)),
    (dn.Conv2D(2, 3, (4, 3), stride=(2, 3), padding="same", dilation=(1, 2)), (7, 8, 2)),
    (dn.Conv3D(2, 3, 2, stride=(1, 2, 1), padding="same"), (3, 4, 3, 2)),
    (dn.SpectralConv(2, 3, (2, 3)), (6, 7, 2)),
    (dn.LSTM(3, 4, bidirectional=True), (5, 3)),
    (dn.GRU(3, 4, return_state=True), (5, 3)),
    (dn.Attention(4, 2, causal=True, rotary=True), (5, 4)),
    (dn.Sequential(dn.SinusoidalPositions(), dn.LearnedPositions(6, 4), dn.TransformerBlock(4, 2, 6)), (5, 4)),
    (dn.MaxPool1D(3, 2, padding=1), (8, 2)),
    (dn.MaxPool2D((2, 3), padding="same"), (5, 7, 2)),
    (dn.AveragePool1D(2), (7, 2)),
    (dn.AveragePool2D(3, 2, padding="same"), (6, 7, 2)),
    (dn.GlobalAveragePool(), (6, 2)),
    (dn.Upsample2D((3, 7)), (30, 9, 2)),
    (dn.Flatten(), (2, 3, 4)),
    (dn.Reshape(-1, 2), (3, 4)),
    (dn.BatchNorm(3, epsilon=0.1), (3,)),
    (dn.BatchNorm(3), (4, 5, 3)),
    (dn.LayerNorm(6, epsilon=0.1), (2, 6)),
    (dn.Standardize([1, -2], [0.5, 3]), (2,)),
    (dn.Sequential(dn.Flatten(), dn.Embedding(7, 3)), (2, 2)),
    (dn.Residual(dn.Dense(3, 4), dn.GELU(), shortcut=dn.Dense(3, 4)), (3,)),
    (dn.Sequential(dn.Conv2D(1, 3, 3), dn.ReLU(), dn.MaxPool2D(), dn.Residual(gated()), dn.Flatten()), (8, 8, 1)),
    (two_outputs_and_a_shared_layer(), (4,)),
    (joined_along_rows(), (4, 3)),
]


def scramble(model):
    random = np.random.default_rng(0)
    for array in model.parameters.values():
        array[...] = random.normal(0, 0.4, array.shape)
    for array in model.buffers.values():
        array[...] = random.uniform(0.5, 2, array.shape)
    return model


def exported(model, shape, folder):
    dn.export_onnx(model, folder / "model.onnx", shape)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    import onnxruntime

    return onnxruntime.InferenceSession(folder / "model.onnx")


def assert_matches(model, session, *x, tolerance=1e-5):
    found = session.run(None, {declared.name: array for declared, array in zip(session.get_inputs(), x, strict=True)})
    expected = model(*x)
    for one, other in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("model", "shape"), CASES, ids=[repr(model) for model, _ in CASES])
def test_onnxruntime_gives_the_same_output_at_any_batch_size(model, shape, tmp_path):
    session, random = exported(scramble(model), shape, tmp_path), np.random.default_rng(1)
    takes_ids = session.get_inputs()[0].type == "tensor(int64)"
    assert takes_ids == ("Embedding" in repr(model))
    for rows in (1, 5):
        x = random.integers(0, 7, (rows, *shape)) if takes_ids else 3 * random.standard_normal((rows, *shape), "f")
        assert_matches(model, session, x)


def test_the_cases_hold_every_public_layer():
    def kinds(function):
        return {type(function)}.union(*map(kinds, function.children().values()))

    # tests/test_scientific_layers.py exports `KINDS`.
    public = {kind for kind in vars(dn).values() if isinstance(kind, type) and issubclass(kind, Layer)}
    assert public - KINDS <= set().union(*(kinds(model) for model, _ in CASES))


def test_ids_beside_floats(tmp_path):
    ids, numbers = dn.Input(), dn.Input()
    inner = dn.Graph((ids, numbers), dn.Concatenate()(dn.Embedding(9, 2)(ids), numbers))
    model = dn.Sequential(inner, dn.Dense(5, 1))
    session = exported(model, [(), (3,)], tmp_path)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [
        ("input_0", ["batch"]),
        ("input_1", ["batch", 3]),
    ]
    assert_matches(model, session, np.array([8, 0]), np.ones((2, 3), np.float32))


def test_an_input_that_is_both_an_id_and_a_number_stays_a_float(tmp_path):
    x = dn.Input()
    model = dn.Graph(x, dn.Add()(dn.Flatten()(dn.Embedding(4, 1)(x)), x))
    assert_matches(model, exported(model, (2,), tmp_path), np.array([[3, 1]], np.float32))


@pytest.mark.parametrize(("model", "shape"), CASES, ids=[repr(model) for model, _ in CASES])
def test_a_float64_model_keeps_its_digits(model, shape, tmp_path):
    model, random = scramble(copy.deepcopy(model).astype(np.float64)), np.random.default_rng(1)
    x = random.integers(0, 7, (3, *shape)) if "Embedding" in repr(model) else 3 * random.standard_normal((3, *shape))
    assert_matches(model, exported(model, shape, tmp_path), x, tolerance=1e-13)


def test_timestamps_reach_standardize_unrounded(tmp_path):
    times, others = 1.7e9 + np.arange(20.0)[:, None], np.ones((20, 2), np.float32)
    first, second = dn.Input(), dn.Input()
    model = dn.Graph((first, second), dn.Add()(dn.Standardize.from_data(times)(first), dn.Dense(2, 1)(second)))
    assert_matches(model, exported(model, [(1,), (2,)], tmp_path), times, others)


def test_an_id_out_of_range_fails_as_in_distnet(tmp_path):
    session = exported(dn.Embedding(4, 2), (), tmp_path)
    for wrong in (-1, 4):
        with pytest.raises(Exception, match="takes whole numbers from 0 to 3"):
            session.run(None, {"input": np.array([1, wrong])})


def test_data_far_from_zero(tmp_path):
    x = np.random.default_rng(0).normal(5000, 1, (20, 16)).astype(np.float32)
    batch_norm = dn.BatchNorm(16)
    batch_norm.buffers["running_mean"][...] = 5000.3
    for model in (dn.Standardize.from_data(x), dn.Standardize.from_data(x).astype(np.float64), batch_norm):
        assert_matches(model, exported(model, (16,), tmp_path), x.astype(model.dtype))


def test_shared_weights_are_written_once_under_their_name(tmp_path):
    dn.export_onnx(two_outputs_and_a_shared_layer(), tmp_path / "model.onnx", 4)
    assert [each.name for each in onnx.load(tmp_path / "model.onnx").graph.initializer] == ["0.weight", "0.bias"]


class Gain(dn.ParametricFunction):
    def output(self, x):
        return 2 * x


class Doubled(dn.Dense):
    def output(self, x):
        return 2 * super().output(x)


@pytest.mark.parametrize("layer", [Gain(), Doubled(2, 2)], ids=lambda layer: type(layer).__name__)
def test_an_opaque_layer_is_refused_by_name(layer, tmp_path):
    with pytest.raises(dn.TraceError, match=f"layer 1.0, {type(layer).__name__}.*write it as compute"):
        dn.export_onnx(dn.Sequential(dn.Dense(2, 2), dn.Residual(layer)), tmp_path / "model.onnx", (2,))
    assert not list(tmp_path.iterdir())


def test_a_subclass_that_only_builds_is_exported(tmp_path):
    class Block(dn.Sequential):
        def __init__(self):
            super().__init__(dn.Dense(2, 3), dn.Tanh())

    model = Block()
    assert_matches(model, exported(model, (2,), tmp_path), np.ones((3, 2), np.float32))


def test_a_shape_with_the_batch_axis_is_explained(tmp_path):
    with pytest.raises(dn.ShapeError, match="without the batch axis"):
        dn.export_onnx(dn.Conv2D(1, 2, 3), tmp_path / "model.onnx", (1, 8, 8, 1))


def test_the_same_model_leaves_the_file_alone(tmp_path):
    model, path = dn.Sequential(dn.Dense(2, 2), dn.GELU()), tmp_path / "model.onnx"
    dn.export_onnx(model, path, (2,))
    before = path.stat().st_ino
    dn.export_onnx(model, path, (2,))
    assert path.stat().st_ino == before
