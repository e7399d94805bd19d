"""`fit`, `Trainer`, `evaluate` and `predict` in one process."""

import tracemalloc

import numpy as np
import pytest
from support.closeness import assert_close

import distnet as dn

random = np.random.default_rng(0)
X, LABELS = random.standard_normal((47, 6)), random.integers(3, size=47)
IMAGES = random.standard_normal((47, 7, 8, 2))


def perceptron(*middle):
    layers = dn.Dense(6, 17), dn.ReLU(), *middle, dn.Dense(17, 9), dn.Tanh(), dn.Dense(9, 3)
    return dn.Sequential(*layers).astype(np.float64).initialize(0)


def residual_network(*middle):
    block = dn.Residual(dn.Conv2D(5, 5, 3, padding="same", bias=False), dn.BatchNorm(5), dn.SiLU(), *middle)
    layers = dn.Conv2D(2, 5, 2), dn.ReLU(), dn.MaxPool2D(2), block, dn.Flatten(), dn.LayerNorm(45), dn.Dense(45, 3)
    return dn.Sequential(*layers).astype(np.float64).initialize(0)


def fit(model, x=X, y=LABELS, **options):
    settings = {"optimizer": dn.Adam(0.01), "batch_size": 11, "epochs": 2, "progress": False}
    return dn.fit(dn.Cost(model, dn.CrossEntropy()), x, y, **settings | options)


def batches_of(**options):
    """The row numbers in each batch, as a layer sees them."""
    seen = []

    class Watch(dn.ParametricFunction):
        def forward(self, x, context):
            seen.extend([x[:, 0].astype(int).tolist()] * context.training)
            return x, lambda gradient: gradient

    fit(dn.Sequential(Watch(), dn.Dense(1, 3)), np.arange(47)[:, None], **options)
    return seen


def assert_same(model, expected, tolerance=0.0):
    for name, array in {**expected.parameters, **expected.buffers}.items():
        assert_close({**model.parameters, **model.buffers}[name], array, tolerance, name)


def test_every_row_is_used_once_an_epoch_in_a_new_order_drawn_from_the_seed():
    batches = batches_of(epochs=3)
    assert [len(batch) for batch in batches] == [11, 11, 11, 11, 3] * 3
    orders = np.concatenate(batches).reshape(3, 47)
    assert (np.sort(orders) == np.arange(47)).all()
    assert len(np.unique(orders, axis=0)) == 3
    assert batches == batches_of(epochs=3, seed=0) != batches_of(epochs=3, seed=1)
    assert np.concatenate(batches_of(shuffle=False)).tolist() == list(range(47)) * 2
    assert [len(batch) for batch in batches_of(batch_size=10**12)] == [47, 47]


def test_a_hand_written_loop_is_fit():
    model, expected = (residual_network(dn.Dropout(0.3)) for _ in range(2))
    history = fit(expected, IMAGES, seed=4, epochs=1)
    trainer = dn.Trainer(dn.Cost(model, dn.CrossEntropy()), dn.Adam(0.01), seed=4)
    losses = [trainer.step(IMAGES[rows], LABELS[rows]) * len(rows) for rows in batches_of(seed=4, epochs=1)]
    assert_same(model, expected)
    assert history["loss"] == pytest.approx([sum(losses) / 47])


def test_a_trainer_follows_what_the_loop_changes_between_steps():
    model, expected, optimizer = perceptron(), perceptron(), dn.SGD(0.1)
    trainer, cost = dn.Trainer(dn.Cost(model, dn.CrossEntropy()), optimizer), dn.Cost(expected, dn.CrossEntropy())
    for change in (
        lambda model: None,
        lambda model: model.initialize(7),
        lambda model: model.freeze("0.*"),
        lambda model: setattr(optimizer, "learning_rate", 0.5),
        lambda model: model.astype(np.float32).astype(np.float64),
        lambda model: model.unfreeze(),
    ):
        change(model), change(expected)
        trainer.step(X, LABELS)
        gradients = cost.gradients(X, LABELS)
        expected.update({name: optimizer.learning_rate * gradients[name] for name in gradients.keys() - model.frozen})
        assert_same(model, expected, 1e-12)


def test_the_textbook_call_is_plain_descent_until_the_callback_stops_it():
    model, expected = perceptron(), perceptron()
    history = dn.stochastic_gradient_descent(
        dn.Cost(model, dn.CrossEntropy()), X, LABELS, 0.1, 11, lambda state: state.epoch == 3
    )
    assert history["loss"] == fit(expected, optimizer=dn.SGD(0.1), epochs=3)["loss"]
    assert_same(model, expected)


@pytest.mark.parametrize("size", [1, 4, 11, 100])
def test_micro_batches_change_nothing_but_rounding(size):
    def jitter(x, y, random):
        return x + random.normal(shape=x.shape[1:]), y

    model, expected = perceptron(dn.Dropout(0.3)), perceptron(dn.Dropout(0.3))
    options = {"sample_weight": 1 + LABELS, "transform": jitter}
    assert fit(model, micro_batch_size=size, **options)["loss"] == pytest.approx(fit(expected, **options)["loss"])
    assert_same(model, expected, 1e-9)


def test_a_transform_may_reshape_and_overwrite_its_rows_and_never_sees_validation_data():
    def transform(x, y, random):
        x *= 2
        return x[:, :6], np.eye(3)[y]

    model, expected, wide = perceptron(), perceptron(), np.hstack([X, X])
    history = fit(model, wide, transform=transform, validation_data=(X, LABELS))
    assert history["val_loss"] == fit(expected, 2 * X, validation_data=(X, LABELS))["val_loss"]
    assert np.array_equal(wide, np.hstack([X, X]))


def test_a_transform_draws_new_numbers_for_each_call_row_and_step():
    def draws(seed):
        seen = []

        def transform(x, y, random):
            seen.append([random.uniform(2, 4, (50,)), random.normal(1, 3, (50,)), random.integers(-1, 2, (50,))])
            return x, y

        fit(perceptron(), transform=transform, seed=seed, epochs=4)
        return np.concatenate(seen, 1)

    uniform, normal, whole = first = draws(0)
    assert [uniform.mean(), normal.mean(), normal.std(), whole.mean()] == pytest.approx([3, 1, 3, 0], abs=0.1)
    assert set(whole.ravel()) == {-1, 0, 1}
    assert len(np.unique(uniform[:, :2], axis=0)) == 4 * 47
    assert abs(np.corrcoef(uniform.ravel(), normal.ravel())[0, 1]) < 0.05
    assert np.array_equal(first, draws(0))
    assert not np.array_equal(first, draws(1))


def test_max_steps_and_validate_every_count_steps():
    seen, optimizer = [], dn.SGD()
    history = fit(
        perceptron(),
        optimizer=optimizer,
        epochs=None,
        max_steps=12,
        validate_every=4,
        validation_data=(X, LABELS),
        validation_callback=lambda state: seen.append((state.epoch, state.step)),
    )
    assert seen == [(1, 4), (1, 5), (2, 8), (2, 10), (3, 12)]
    assert optimizer.step == 12
    assert {len(values) for values in history.values()} == {3}


def test_no_epochs_change_nothing():
    model = perceptron()
    assert dict(fit(model, epochs=0)) == {}
    assert_same(model, perceptron())


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1e300])
def test_a_bad_row_stops_the_run_at_its_step_with_the_weights_before_it(wrong):
    x, (model, expected) = IMAGES.copy(), (residual_network().astype(np.float32) for _ in range(2))
    x[25, 3, 3, 0] = wrong
    with pytest.raises(dn.NonFiniteError, match=r"step 3 .* row 25 of x"):
        fit(model, x, shuffle=False)
    fit(expected, IMAGES, shuffle=False, max_steps=2)
    assert_same(model, expected)


def test_a_run_that_diverges_says_so_and_keeps_finite_weights():
    model = dn.Sequential(dn.Dense(6, 6), dn.Dense(6, 6))
    with pytest.raises(dn.NonFiniteError, match="lower the learning rate"):
        dn.fit(dn.Cost(model, dn.MSE()), X, X, optimizer=dn.SGD(1e3), batch_size=11, epochs=50, progress=False)
    assert all(np.isfinite(array).all() for array in model.parameters.values())


def test_predict_refuses_an_unfit_out():
    for out, words in ((np.zeros((47, 1)), r"shape \(47, 3\)"), (np.zeros((47, 3), int), "array of floats")):
        with pytest.raises(ValueError, match=words):
            dn.predict(perceptron(), X, out=out)


def test_evaluate_and_predict_change_nothing_and_follow_the_weights():
    model = residual_network(dn.Dropout(0.5))
    cost = dn.Cost(model, dn.CrossEntropy())
    assert dn.evaluate(cost, IMAGES, LABELS) == dn.evaluate(cost, IMAGES, LABELS)
    dn.predict(model, IMAGES)
    assert_same(model, residual_network(dn.Dropout(0.5)))
    model.parameters["6.weight"][...] = 0
    assert dn.evaluate(cost, IMAGES, LABELS)["loss"] == pytest.approx(np.log(3))
    assert not dn.predict(model, IMAGES).any()


def test_the_world_of_one_process():
    world = dn.world()
    assert (world.rank, world.size, world.sum(2.5), world.broadcast({"a": 1})) == (0, 1, 2.5, {"a": 1})
    assert np.array_equal(world.sum(X), X)
    world.barrier()


@pytest.mark.parametrize("way", ["fit", "Trainer"])
@pytest.mark.parametrize("optimizer", [dn.Adam, dn.LAMB])
def test_a_warm_step_allocates_no_tensor(optimizer, way):
    """The smallest tensor here, the model's output, has 256 kB. Python's own objects take far less."""
    layers = (
        dn.Conv2D(8, 128, 3, padding=1),
        dn.BatchNorm(128),
        dn.ReLU(),
        dn.MaxPool2D(),
        dn.Dropout(0.1),
        dn.Flatten(),
    )
    cost = dn.Cost(dn.Sequential(*layers, dn.Dense(512, 256), dn.Softmax()), dn.CrossEntropy(), {"*": dn.L2(1e-3)})
    x, y, peaks = random.standard_normal((256 * 8, 4, 4, 8)).astype(np.float32), np.arange(256 * 8) % 256, []

    def schedule(step):
        if step == 2 and not tracemalloc.is_tracing():
            tracemalloc.start()
        if step == 6 and tracemalloc.is_tracing():
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        return 1e-3

    if way == "fit":
        dn.fit(cost, x, y, optimizer=optimizer(schedule, clip_norm=1), batch_size=256, epochs=1, progress=False)
    else:
        trainer = dn.Trainer(cost, optimizer(schedule, clip_norm=1))
        for start in range(0, len(x), 256):
            trainer.step(x[start : start + 256], y[start : start + 256])
    assert 0 < peaks[0] < 32_000
