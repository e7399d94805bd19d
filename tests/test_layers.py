"""One table that every layer passes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from support.closeness import assert_close
from support.scientific_layers import KINDS
from support.threads import threads

import distnet as dn
from distnet.core.arrays import map_batch, members
from distnet.core.layer import Layer
from distnet.core.tree import walk
from distnet.kernels.runtime import processor


@dataclass
class Case:
    build: Any
    shape: Any  # of a batch; a list for several inputs
    ids: int = 0

    def model(self, dtype):
        model, random = self.build().astype(dtype).initialize(1), np.random.default_rng(2)
        for name, array in {**model.parameters, **model.buffers}.items():
            if array.ndim == 1:  # biases of 0 and gains of 1 would hide mistakes
                array += random.uniform(0 if name.endswith(("variance", "scale")) else -0.5, 0.5, array.shape)
        return model

    def batch(self, dtype, seed=0, rows=None):
        random = np.random.default_rng(seed)

        def draw(shape):
            shape = shape if rows is None else (rows, *shape[1:])
            return random.integers(self.ids, size=shape) if self.ids else noise(shape, dtype, random)

        return tuple(map(draw, self.shape)) if isinstance(self.shape, list) else draw(self.shape)


def noise(shape, dtype, seed=9):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def chain(*builders):
    return lambda: dn.Sequential(*(build() for build in builders))


def conv(*arguments, **options):
    return lambda: dn.Conv2D(*arguments, **options)


def dense(*arguments, **options):
    return lambda: dn.Dense(*arguments, **options)


def u_net():
    x = dn.Input()
    skip = dn.ReLU()(dn.Conv2D(2, 3, 3, padding="same")(x))  # used twice, so its pool must not be fused
    low = dn.Tanh()(dn.Conv2D(3, 4, 3, padding="same")(dn.MaxPool2D(2)(skip)))
    return dn.Graph(x, dn.Conv2D(7, 1, 1)(dn.Concatenate()(skip, dn.Upsample2D(2)(low))))


ACTIVATIONS = (dn.Identity, dn.ReLU, dn.LeakyReLU, dn.Tanh, dn.Sigmoid, dn.GELU, dn.SiLU, dn.Softplus, dn.Softmax)
SMALL = {
    **{kind.__name__: Case(kind, (5, 19)) for kind in ACTIVATIONS},
    **{f"Dense+{kind.__name__}": Case(chain(dense(5, 19), kind), (7, 5)) for kind in ACTIVATIONS},
    "LeakyReLU steep": Case(chain(dense(3, 4), lambda: dn.LeakyReLU(2.5)), (7, 3)),
    "Softmax of pixels": Case(dn.Softmax, (3, 2, 4, 5)),
    "Dense": Case(dense(7, 3), (5, 7)),
    "Dense 1 to 1": Case(dense(1, 1), (4, 1)),
    "Dense without bias": Case(chain(dense(4, 17, bias=False), dn.Tanh), (3, 4)),
    "Dense of sequences": Case(dense(6, 4), (3, 5, 6)),
    "Conv1D": Case(lambda: dn.Conv1D(3, 5, 3), (4, 11, 3)),
    "Conv1D strided": Case(lambda: dn.Conv1D(2, 3, 4, stride=3, padding=2, dilation=2), (3, 17, 2)),
    "Conv1D+ReLU+pool": Case(chain(lambda: dn.Conv1D(1, 4, 3, padding="same"), dn.ReLU, dn.MaxPool1D), (3, 9, 1)),
    "Conv2D": Case(conv(3, 5, 3), (3, 6, 7, 3)),
    "Conv2D 1x1": Case(conv(5, 3, 1), (3, 4, 3, 5)),
    "Conv2D 1 to 1": Case(conv(1, 1, 3, padding=1), (3, 5, 5, 1)),
    "Conv2D same": Case(conv(2, 3, (2, 5), padding="same"), (3, 5, 6, 2)),
    "Conv2D strided": Case(conv(3, 2, 3, stride=2, padding="same", bias=False), (3, 8, 7, 3)),
    "Conv2D skipping pixels": Case(conv(2, 3, (1, 2), stride=3), (3, 8, 7, 2)),
    "Conv2D dilated": Case(conv(1, 3, 3, stride=(2, 1), padding=(3, 0), dilation=(2, 3)), (3, 7, 9, 1)),
    "Conv2D whole image": Case(conv(2, 3, 4), (3, 4, 4, 2)),
    "Conv2D+pool": Case(chain(conv(2, 3, 3), dn.MaxPool2D), (3, 8, 8, 2)),
    **{
        f"Conv2D+{kind.__name__}+pool": Case(chain(conv(1, 5, 3), kind, dn.MaxPool2D), (3, 9, 8, 1))
        for kind in (dn.ReLU, dn.LeakyReLU, dn.Tanh, dn.Sigmoid, dn.GELU)
    },
    "Conv2D+ReLU+overlapping pool": Case(chain(conv(2, 3, 2), dn.ReLU, lambda: dn.MaxPool2D(3, 2, 1)), (3, 8, 7, 2)),
    "Conv2D+pool+ReLU": Case(chain(conv(2, 3, 3), lambda: dn.MaxPool2D((3, 2)), dn.ReLU), (3, 8, 7, 2)),
    "Conv2D+ReLU+average": Case(chain(conv(2, 3, 3), dn.ReLU, dn.AveragePool2D), (3, 6, 7, 2)),
    "MaxPool1D": Case(lambda: dn.MaxPool1D(3, 2, "same"), (3, 10, 2)),
    "MaxPool2D": Case(dn.MaxPool2D, (3, 5, 6, 3)),
    "MaxPool2D with gaps": Case(lambda: dn.MaxPool2D(2, 3, 1), (3, 7, 6, 2)),
    "MaxPool2D of 144 pixels": Case(lambda: dn.MaxPool2D(12), (2, 12, 12, 2)),
    "AveragePool1D": Case(lambda: dn.AveragePool1D(3), (3, 10, 2)),
    "AveragePool2D": Case(lambda: dn.AveragePool2D((3, 2), (2, 1), 1), (3, 5, 6, 3)),
    "GlobalAveragePool": Case(dn.GlobalAveragePool, (3, 4, 5, 3)),
    "GlobalAveragePool of sequences": Case(dn.GlobalAveragePool, (3, 4, 1)),
    "Upsample2D": Case(lambda: dn.Upsample2D((2, 3)), (3, 2, 3, 3)),
    "Flatten": Case(dn.Flatten, (3, 2, 3, 2)),
    "Reshape": Case(lambda: dn.Reshape((-1, 3)), (3, 2, 6)),
    "Dropout of nothing": Case(lambda: dn.Dropout(0.0), (4, 19)),
    "BatchNorm": Case(lambda: dn.BatchNorm(19), (6, 19)),
    "BatchNorm of 1 channel": Case(lambda: dn.BatchNorm(1), (6, 3, 1)),
    "BatchNorm of images": Case(lambda: dn.BatchNorm(3, momentum=0.3, epsilon=1e-2), (3, 4, 2, 3)),
    "LayerNorm": Case(lambda: dn.LayerNorm(19), (4, 19)),
    "LayerNorm of sequences": Case(lambda: dn.LayerNorm(3, epsilon=1e-2), (4, 2, 3)),
    "Standardize": Case(lambda: dn.Standardize([1, -2, 3], [0.5, 2, 3]), (4, 2, 3)),
    "Embedding": Case(lambda: dn.Embedding(5, 19), (4, 3), ids=5),
    "Embedding of one column": Case(lambda: dn.Embedding(3, 1), (6,), ids=3),
    "Add": Case(dn.Add, [(3, 4, 5)] * 3),
    "Add stretching": Case(dn.Add, [(3, 1, 5), (3, 4, 1)]),
    "Multiply": Case(dn.Multiply, [(3, 19)] * 3),
    "Multiply by a gate": Case(dn.Multiply, [(3, 2, 4, 5), (3, 1, 1, 5)]),
    "Concatenate": Case(dn.Concatenate, [(3, 2, 1), (3, 2, 18), (3, 2, 3)]),
    "Concatenate single columns": Case(dn.Concatenate, [(3, 1), (3, 1)]),
    "Concatenate along axis 1": Case(lambda: dn.Concatenate(1), [(3, 2, 3), (3, 1, 3)]),
    "Residual": Case(lambda: dn.Residual(dn.Dense(4, 6), dn.ReLU(), dn.Dense(6, 4)), (5, 4)),
    "Residual with a shortcut": Case(
        lambda: dn.Residual(dn.Conv2D(2, 3, 3, 2, 1), dn.BatchNorm(3), shortcut=dn.Conv2D(2, 3, 1, 2)), (3, 5, 5, 2)
    ),
    "Graph": Case(u_net, (2, 4, 6, 2)),
}
# Large enough for several blocks, split sums and threads. Rounding can flip a ReLU or a maximum
# among so many values, so the cases that have one are `KINKED`.
LARGE = {
    "Dense large": Case(chain(dense(530, 131), dn.Tanh), (203, 530)),
    "Dense tall": Case(dense(33, 10), (4500, 33)),
    "Dense of few rows": Case(dense(1100, 300), (3, 1100)),
    "Conv1D large": Case(lambda: dn.Conv1D(17, 70, 5, stride=2, padding="same"), (9, 130, 17)),
    "Conv2D large": Case(conv(32, 64, 3, padding="same"), (6, 14, 14, 32)),
    "Conv2D of colours": Case(chain(conv(3, 33, 5, stride=2, padding=2), dn.Tanh), (17, 31, 32, 3)),
    "Conv2D deep": Case(conv(67, 13, 3, dilation=2), (5, 11, 12, 67)),
    "GELU large": Case(dn.GELU, (130, 257)),
    "Softmax large": Case(dn.Softmax, (130, 1000)),
    "BatchNorm large": Case(lambda: dn.BatchNorm(33), (17, 15, 14, 33)),
    "BatchNorm wide": Case(lambda: dn.BatchNorm(700), (70, 700)),
    "LayerNorm large": Case(lambda: dn.LayerNorm(300), (130, 300)),
    "AveragePool2D large": Case(lambda: dn.AveragePool2D(3, 2), (9, 21, 20, 35)),
    "GlobalAveragePool large": Case(dn.GlobalAveragePool, (9, 21, 20, 35)),
    "Upsample2D large": Case(dn.Upsample2D, (9, 11, 10, 35)),
    "Embedding large": Case(lambda: dn.Embedding(500, 70), (130, 9), ids=500),
    "Concatenate large": Case(dn.Concatenate, [(9, 20, 20, 16), (9, 20, 20, 7)]),
}
KINKED = {
    "MaxPool2D large": Case(dn.MaxPool2D, (9, 21, 20, 35)),
    "multilayer perceptron": Case(chain(dense(784, 256), dn.ReLU, dense(256, 128), dn.ReLU, dense(128, 10)), (64, 784)),
    "two convolutions": Case(
        chain(
            conv(1, 32, 3), dn.ReLU, dn.MaxPool2D, conv(32, 64, 3), dn.ReLU, dn.MaxPool2D, dn.Flatten, dense(1600, 10)
        ),
        (9, 28, 28, 1),
    ),
    "odd convolutions": Case(
        chain(conv(3, 21, 5, padding="same"), dn.LeakyReLU, dn.MaxPool2D, conv(21, 70, 3), dn.ReLU, dn.MaxPool2D),
        (5, 23, 26, 3),
    ),
}
CASES = SMALL | LARGE | KINKED


def table(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


both_types = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)


def after_dense_layers(case, dtype):
    """The layer with something to train before each input, so that training needs its input gradient."""
    shapes = case.shape if isinstance(case.shape, list) else [case.shape]
    inputs = [dn.Input() for _ in shapes]
    before = [x if case.ids else dn.Dense(shape[-1], shape[-1])(x) for x, shape in zip(inputs, shapes, strict=True)]
    return Case(lambda: dn.Graph(inputs, case.build()(*before)), case.shape, case.ids).model(dtype)


def train(model, case, steps=3, **options):
    """The first step records the kernels, the second replays them, and the third has a shorter batch."""
    batches = []
    with dn.Trainer(dn.Cost(model, dn.MSE()), dn.SGD(0.1), **options) as trainer:
        for step in range(steps):
            x = map_batch(lambda array, last=-1 if step == 2 else None: array[:last], case.batch(model.dtype, step))
            y = noise(model.output(x).shape, model.dtype, step + 100)
            batches.append((x, y, trainer.step(x, y)))
    return batches


def test_the_table_has_every_layer():
    public = {kind for kind in Layer.by_name.values() if kind.__name__ in dn.__all__}
    assert public - KINDS <= {type(layer) for case in SMALL.values() for _, layer in walk(case.build())}


@table({name: case for name, case in CASES.items() if any(kind in name for kind in ("Dense", "Conv", "conv", "perc"))})
def test_bfloat16_training_is_close_to_float32(case):
    model, exact = (after_dense_layers(case, np.float32) for _ in range(2))
    start = {name: array.copy() for name, array in model.parameters.items()}
    losses = [train(model, case, precision="bfloat16")[1][2], train(exact, case)[1][2]]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    moves = [
        np.concatenate([(each.parameters[name] - start[name]).ravel() for name in start]) for each in (model, exact)
    ]
    has_kinks = any(isinstance(layer, dn.ReLU | dn.LeakyReLU | dn.MaxPool1D | dn.MaxPool2D) for _, layer in walk(model))
    assert np.linalg.norm(moves[0] - moves[1]) < (0.3 if has_kinks else 0.02) * np.linalg.norm(moves[1])
    has_products = any(x.size > 1 and (x.ndim == 2 or x[..., 0].size >= 32) for x in start.values() if x.ndim > 1)
    assert np.array_equal(*moves) != (processor.HAS_BFLOAT16 and has_products)


@table(LARGE | KINKED)
def test_threads_change_no_bit(case):
    results = []
    for count in (1, 2, 3):
        with threads(count):
            model = after_dense_layers(case, np.float32)
            train(model, case)
            results.append([model.output(case.batch(np.float32)), *model.parameters.values(), *model.buffers.values()])
    for other in results[1:]:
        assert all(map(np.array_equal, results[0], other, strict=True))


@table(SMALL)
def test_gradients_agree_with_finite_differences(case):
    model, x = case.model(np.float64), case.batch(np.float64)
    output_gradient = noise(model.output(x).shape, np.float64)
    input_gradient, gradients = model.gradients(x, output_gradient)
    pairs = [(model.parameters[name], gradient) for name, gradient in gradients.items()]
    pairs += [] if case.ids else list(zip(members(x), members(input_gradient), strict=True))
    for values, gradient in pairs:
        expected = np.empty_like(values)
        for index in np.ndindex(values.shape):
            centre, sides = values[index], []
            for shift in (1e-6, -1e-6, 0):
                values[index] = centre + shift
                sides += [np.vdot(model.output(x), output_gradient)] if shift else []
            expected[index] = (sides[0] - sides[1]) / 2e-6
        assert_close(gradient, expected, 1e-6)


@table(SMALL)
def test_an_empty_batch_gives_an_empty_output_and_zero_gradients(case):
    model, x = case.model(np.float32), case.batch(np.float32, rows=0)
    output = model.output(x)
    assert output.shape == (0, *model.output(case.batch(np.float32)).shape[1:])
    input_gradient, gradients = model.gradients(x, output)
    assert [each.shape for each in members(input_gradient)] == [each.shape for each in members(x)]
    assert not any(gradient.any() for gradient in gradients.values())


@table(SMALL)
def test_the_caller_owns_results_and_keeps_its_arrays(case):
    model, x = case.model(np.float32), case.batch(np.float32)
    output_gradient = noise(model.output(x).shape, np.float32)
    results = [model.output(x), *members(model.gradients(x, output_gradient)[0])]
    results += model.gradients(x, output_gradient)[1].values()
    kept = [array.copy() for array in results]
    model.output(other := case.batch(np.float32, seed=1))
    model.gradients(other, output_gradient + 1)
    assert all(map(np.array_equal, results, kept, strict=True))
    assert not any(np.shares_memory(a, b) for a in results for b in (*members(x), output_gradient))
    assert all(map(np.array_equal, members(x), members(case.batch(np.float32)), strict=True))
    assert np.array_equal(output_gradient, noise(output_gradient.shape, np.float32))


@table(SMALL)
def test_a_row_does_not_depend_on_its_neighbours(case):
    model, x = case.model(np.float32), case.batch(np.float32, rows=5)
    alone = model.output(map_batch(lambda array: array[2:3], x))
    for array in () if case.ids else members(x):
        array[[1, 3]] = np.nan
    assert_close(model.output(x)[2:3], alone)


@both_types
@table(SMALL)
def test_save_and_load_keep_every_bit(case, dtype, tmp_path):
    model, x = case.model(dtype), case.batch(dtype)
    dn.save(model, tmp_path / "model.safetensors")
    loaded = dn.load(tmp_path / "model.safetensors")
    assert (type(loaded), repr(loaded), loaded.dtype) == (type(model), repr(model), dtype)
    np.testing.assert_equal(dict(loaded.parameters), dict(model.parameters))
    np.testing.assert_equal(dict(loaded.buffers), dict(model.buffers))
    assert np.array_equal(loaded.output(x), model.output(x))


@table({name: case for name, case in SMALL.items() if not case.ids and "Conv" not in name and "gaps" not in name})
def test_nan_is_never_swallowed(case):
    x = map_batch(lambda array: np.full_like(array, np.nan), case.batch(np.float32))
    assert np.isnan(case.model(np.float32).output(x)).all()
