"""Small float64 problems whose sizes divide by no rank count, and ways to compare their results."""

import numpy as np

import distnet as dn

ROWS, BATCH = 103, 17  # seven steps an epoch, the last on one row
STEPS_PER_EPOCH = 7


def table(rows=ROWS, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 6))
    return x, (x[:, :3] + 0.5 * random.normal(size=(rows, 3))).argmax(1)


def images(rows=ROWS):
    x = np.random.default_rng(0).normal(size=(rows, 6, 6, 2))
    return x, x[:, :3, 0, 0].argmax(1)


def network(*layers, seed=0):
    return dn.Sequential(*layers).initialize(seed).astype(np.float64)


def perceptron(seed=0):
    return network(dn.Dense(6, 13), dn.Tanh(), dn.Dense(13, 11), dn.ReLU(), dn.Dense(11, 3), seed=seed)


def noisy_perceptron(seed=0):
    """With running statistics and randomness, which a checkpoint must also carry."""
    hidden = dn.Dense(6, 13, bias=False), dn.BatchNorm(13), dn.ReLU(), dn.Dropout(0.2)
    return network(*hidden, dn.Dense(13, 3), seed=seed)


def residual_network():
    def convolution(inputs):
        return dn.Conv2D(inputs, 4, 3, padding="same", bias=False), dn.BatchNorm(4), dn.ReLU()

    block = dn.Residual(*convolution(4), dn.Dropout(0.1), *convolution(4))
    return network(*convolution(2), block, dn.MaxPool2D(2), dn.Flatten(), dn.Dropout(0.2), dn.Dense(36, 3))


def fit(model, data=None, *, loss=None, regularizers=None, **settings):
    """`dn.fit` with defaults for all that a test does not care about."""
    cost = dn.Cost(model, loss or dn.CrossEntropy(), regularizers)
    defaults = {"optimizer": dn.Adam(0.01), "batch_size": BATCH, "epochs": 2, "progress": False}
    return dn.fit(cost, *(data or table()), **defaults | settings)


def full_recipe(**settings):
    """A run with every kind of state. Its rate falls on a plateau, and it stops early and restores the best weights."""
    model, optimizer = noisy_perceptron(), dn.Adam(dn.Warmup(dn.CosineDecay(0.2, 200), 5))
    callbacks = [dn.ReduceOnPlateau(patience=1, factor=0.7), dn.EarlyStopping(patience=3)]
    defaults = {"epochs": 30, "validation_data": table(21, seed=1), "callbacks": callbacks, "optimizer": optimizer}
    history = fit(model, **defaults | settings)
    state = {f"{name} {key}": array for name, arrays in optimizer.state.items() for key, array in arrays.items()}
    return arrays_of(model) | state | {f"history of {name}": np.array(values) for name, values in history.items()}


def arrays_of(model):
    return {name: array.copy() for name, array in (*model.parameters.items(), *model.buffers.items())}


def assert_close(found, expected, tolerance=1e-9):
    """For mappings of names to arrays."""
    assert sorted(found) == sorted(expected)
    for name in expected:
        assert np.isfinite(expected[name]).all(), name
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance, err_msg=name, strict=True)


def assert_identical(found, expected):
    assert_close(found, expected, tolerance=0)


def assert_same_on_every_rank(arrays):
    assert_identical(arrays, dn.world().broadcast(arrays))
