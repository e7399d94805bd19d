"""Ways in which data-parallel training goes wrong quietly, and errors that all ranks must raise together."""

import numpy as np
import pytest
from mpi4py import MPI
from support.problems import (
    BATCH,
    ROWS,
    STEPS_PER_EPOCH,
    arrays_of,
    assert_close,
    assert_identical,
    assert_same_on_every_rank,
    fit,
    network,
    noisy_perceptron,
    perceptron,
    table,
)

import distnet as dn

pytestmark = pytest.mark.mpi(min_size=2)
RANK, LAST = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size - 1


class Recorder(dn.ParametricFunction):
    """Keeps what passes through it in training."""

    def __init__(self):
        self._seen = []

    def forward(self, x, context):
        if context.training:
            self._seen.append(x[:0] if context.has_no_rows else x.copy())
        return x, lambda gradient: gradient

    def batches(self, comm):
        return [np.concatenate(shards) for shards in zip(*comm.allgather(self._seen), strict=True)]


def numbered_batches(comm, **settings):
    recorder, numbers = Recorder(), np.arange(ROWS, dtype=float)[:, None]
    fit(network(recorder, dn.Dense(1, 3)), (numbers, table()[1]), epochs=3, comm=comm, **settings)
    return [batch[:, 0].astype(int).tolist() for batch in recorder.batches(comm)]


def test_each_epoch_has_a_new_order_and_every_row_once():
    batches = numbered_batches(MPI.COMM_WORLD)
    assert [len(batch) for batch in batches] == ([BATCH] * 6 + [1]) * 3
    epochs = np.concatenate(batches).reshape(3, ROWS)
    assert (np.sort(epochs) == np.arange(ROWS)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert batches == numbered_batches(MPI.COMM_SELF) != numbered_batches(MPI.COMM_WORLD, seed=1)
    assert np.concatenate(numbered_batches(MPI.COMM_WORLD, shuffle=False)).tolist() == [*range(ROWS)] * 3


def test_dropout_masks_differ_by_row_step_and_layer_but_not_by_rank_count():
    def masks(comm):
        recorders, ones = [Recorder(), Recorder()], np.ones((10, 200))
        x = dn.Input()
        branches = [recorder(dn.Dropout(0.5)(x)) for recorder in recorders]
        model = dn.Graph(x, dn.Dense(200, 3)(dn.Add()(*branches))).initialize(0).astype(np.float64)
        fit(model, (ones, np.arange(10) % 3), batch_size=10, epochs=3, comm=comm)
        return np.concatenate([batch for recorder in recorders for batch in recorder.batches(comm)])

    found = masks(MPI.COMM_WORLD)
    assert len(np.unique(found, axis=0)) == len(found) == 60
    np.testing.assert_array_equal(found, masks(MPI.COMM_SELF))


def test_batch_norm_on_sorted_rows_uses_the_global_statistics(strategy):
    x = 1e6 + np.repeat([0.0, 10, 20], 4)[:, None] + np.random.default_rng(0).normal(size=(12, 2))
    recorder, labels = Recorder(), np.repeat([0, 1, 2], 4)
    model = network(dn.BatchNorm(2), recorder, dn.Dense(2, 3))
    fit(model, (x, labels), batch_size=12, epochs=1, shuffle=False, strategy=strategy)
    np.testing.assert_allclose(
        recorder.batches(MPI.COMM_WORLD)[0], (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), atol=1e-9
    )
    mean, variance = model.buffers.values()
    np.testing.assert_allclose([mean, variance], [0.1 * x.mean(0), 0.9 + 0.1 * x.var(0, ddof=1)], rtol=1e-9)


def test_every_rank_starts_from_the_first_ranks_weights(strategy):
    model, alone = noisy_perceptron(seed=RANK), noisy_perceptron(seed=0)
    for buffer in model.buffers.values():
        buffer += RANK
    fit(model, strategy=strategy)
    fit(alone, comm=MPI.COMM_SELF)
    assert_same_on_every_rank(arrays_of(model))
    assert_close(arrays_of(model), arrays_of(alone))


def test_replicas_that_drift_apart_are_noticed_and_put_right(repairs):
    def round_differently(x, y, _random):
        if (RANK, optimizer.step) == (LAST, 3):
            model.buffers["1.running_mean"][0] += 1e-12
        return x, y

    fit(model := noisy_perceptron(), optimizer=(optimizer := dn.Adam(0.01)), transform=round_differently)
    assert repairs.pop() == STEPS_PER_EPOCH
    assert_same_on_every_rank(arrays_of(model))


def test_flat_targets_mean_one_column():
    x, (flat, column) = table()[0], (network(dn.Dense(6, 1)) for _ in range(2))
    histories = fit(flat, (x, x[:, 0]), loss=dn.MSE()), fit(column, (x, x[:, :1]), loss=dn.MSE())
    assert histories[0] == histories[1]
    assert_identical(arrays_of(flat), arrays_of(column))


def test_evaluate_and_predict_cover_exactly_the_rows_given():
    model, (x, y) = perceptron(), table(21)
    output = model.output(x)
    log_probabilities = output - np.log(np.exp(output).sum(1, keepdims=True))
    metrics = {"confusion_matrix": dn.ConfusionMatrix(), "median": lambda prediction, _y: np.median(prediction)}
    scores = dn.evaluate(dn.Cost(model, dn.CrossEntropy()), x, y, metrics=metrics)
    assert scores["loss"] == pytest.approx(-log_probabilities[np.arange(21), y].mean(), abs=1e-12)
    assert scores["accuracy"] == (output.argmax(1) == y).mean()
    assert scores["median"] == pytest.approx(np.median(np.exp(log_probabilities)), abs=1e-12)
    assert scores["confusion_matrix"].sum() == 21
    for rows in (10, 2, 1):
        np.testing.assert_allclose(dn.predict(model, x[:rows]), output[:rows], atol=1e-12, strict=True)


def test_every_rank_follows_what_the_callback_decides_and_changes(strategy):
    def train(**settings):
        model, optimizer, penalty, calls = noisy_perceptron(), dn.SGD(0.1, 0.9), dn.L2(0.01), []
        start = arrays_of(model)

        def meddle(state):
            calls.append(state.epoch)
            if state.epoch == 1:
                state.optimizer.learning_rate, state.optimizer.momentum, state.optimizer.clip_norm = 0.03, 0.5, 0.2
            if state.epoch == 2:
                for name, array in (*state.model.parameters.items(), *state.model.buffers.items()):
                    array[...] = start[name]
            if state.epoch == 3:
                state.model.freeze("0.*")
                state.model[3].rate, penalty.strength = 0.5, 0.3
            return state.epoch == 4

        settings |= {"optimizer": optimizer, "regularizers": {"*": penalty}, "validation_callback": meddle}
        history = fit(model, epochs=None, **settings)
        assert history["learning_rate"] == [0.1, 0.03, 0.03, 0.03]
        assert (optimizer.step, optimizer.learning_rate, model.frozen) == (4 * STEPS_PER_EPOCH, 0.03, {"0.weight"})
        return arrays_of(model), calls

    result, calls = train(strategy=strategy)
    assert calls == ([] if RANK else [1, 2, 3, 4])
    assert_same_on_every_rank(result)
    assert_close(result, train(comm=MPI.COMM_SELF)[0])


def test_the_best_weights_are_restored_when_the_epoch_limit_ends_the_run(strategy):
    model, (x, y) = noisy_perceptron(), table()
    contrary = x, (y + 1) % 3  # so that the first epoch is the best
    history = fit(
        model, epochs=4, validation_data=contrary, callbacks=[dn.EarlyStopping(patience=9)], strategy=strategy
    )
    assert np.argmin(history["val_loss"]) < 3 == len(history["loss"]) - 1
    assert dn.evaluate(dn.Cost(model, dn.CrossEntropy()), *contrary)["loss"] == min(history["val_loss"])
    assert_same_on_every_rank(arrays_of(model))


def test_a_callback_evaluates_and_predicts_on_its_own():
    model, (x, y), found = perceptron(), table(21, 1), []

    def look(state):
        found.append(dn.evaluate(dn.Cost(state.model, dn.CrossEntropy()), x, y)["loss"])
        np.testing.assert_array_equal(dn.predict(state.model, x), state.model.output(x))

    history = fit(model, validation_data=(x, y), validation_callback=look)
    assert found == ([] if RANK else pytest.approx(history["val_loss"], abs=1e-12))
    with pytest.raises(RuntimeError, match="needs every rank, but callbacks"):
        fit(model, validation_callback=lambda _state: dn.world().sum(1))


def test_the_textbook_call_stops_every_rank():
    models = perceptron(), perceptron()
    cost = dn.Cost(models[0], dn.CrossEntropy())
    dn.stochastic_gradient_descent(cost, *table(), 0.1, BATCH, lambda state: state.epoch == 3, progress=False)
    fit(models[1], optimizer=dn.SGD(0.1), epochs=3, comm=MPI.COMM_SELF)
    assert_close(*map(arrays_of, models))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_in_one_ranks_rows_stops_all_before_that_step(strategy, value):
    model, before, (x, y) = noisy_perceptron(), noisy_perceptron(), table()
    x[3 * BATCH - 1, 2] = value
    with pytest.raises(dn.NonFiniteError, match=rf"step 3 .*row {3 * BATCH - 1} of x .*rank {LAST}"):
        fit(model, (x, y), shuffle=False, strategy=strategy)
    fit(before, shuffle=False, max_steps=2, strategy=strategy)
    assert_identical(arrays_of(model), arrays_of(before))


def test_a_bad_gradient_on_one_rank_stops_all_and_training_can_go_on(strategy):
    class Overflow(dn.ParametricFunction):
        _calls = 0

        def output(self, x):
            return x

        def gradients(self, x, output_gradient):
            self._calls += 1
            return output_gradient + (np.inf if (RANK, self._calls) == (LAST, 4) else 0), {}

    model, healthy = (network(dn.Dense(6, 5), layer, dn.Dense(5, 3)) for layer in (Overflow(), dn.Identity()))
    optimizer = dn.Adam(0.01)
    with pytest.raises(dn.NonFiniteError, match=r"step 4 .*gradient"):
        fit(model, optimizer=optimizer, strategy=strategy)
    fit(model, optimizer=optimizer, strategy=strategy)
    fit(healthy, comm=MPI.COMM_SELF)
    assert_close(arrays_of(model), arrays_of(healthy))


def reordered(data):
    order = np.random.default_rng(1).permutation(len(data[0]))
    return data[0][order], data[1][order]


@pytest.mark.parametrize(
    ("different", "complaint"),
    [
        (lambda: {"data": reordered(table())}, "values of x"),
        (lambda: {"data": (table()[0], (table()[1] + 1) % 3)}, "values of y"),
        (lambda: {"data": table(ROWS - 1)}, r"shape of x is \[103, 6\] on rank 0, but \[102, 6\]"),
        (lambda: {"validation_data": table(21, seed=2)}, "values of validation x"),
        (lambda: {"validation_data": None}, "validation"),
        (lambda: {"sample_weight": np.ones(ROWS)}, "sample_weight"),
        (lambda: {"batch_size": 16}, "batch_size is 17 on rank 0, but 16"),
        (lambda: {"seed": 5}, "seed is 0 on rank 0, but 5"),
        (lambda: {"epochs": 3}, "epochs is 2 on rank 0, but 3"),
        (lambda: {"strategy": "allreduce"}, "strategy"),
        (lambda: {"checkpoint": "never made"}, "use of checkpoint"),
        (lambda: {"optimizer": dn.Adam(0.02)}, "learning_rate is 0.01 on rank 0, but 0.02"),
        (lambda: {"loss": dn.CrossEntropy(label_smoothing=0.1)}, "loss"),
        (lambda: {"model": network(dn.Dense(6, 3))}, "model layer 0"),
    ],
)
def test_ranks_that_were_given_different_things_refuse_and_name_them(different, complaint):
    settings = {"model": perceptron(), "validation_data": table(21, seed=1)} | (different() if RANK == LAST else {})
    before = arrays_of(settings["model"])
    with pytest.raises(dn.MismatchError, match=complaint):
        fit(**settings)
    assert_identical(arrays_of(settings["model"]), before)


def test_data_that_differs_by_rounding_is_accepted():
    model, alone, (x, y) = perceptron(), perceptron(), table()
    fit(model, (x.astype(np.float32) if RANK else x, y))
    fit(alone, comm=MPI.COMM_SELF)
    assert_close(arrays_of(model), arrays_of(alone), tolerance=1e-5)


def test_the_other_collective_calls_also_refuse_different_arguments():
    cost, own = dn.Cost(perceptron(), dn.CrossEntropy()), table(21, seed=RANK)
    with pytest.raises(dn.MismatchError, match="values of x"):
        dn.evaluate(cost, *own)
    with pytest.raises(dn.MismatchError, match="values of x"):
        dn.Trainer(cost, dn.SGD()).step(*own)
    with pytest.raises(dn.MismatchError, match="values of the model"):
        dn.predict(perceptron(seed=RANK), table()[0])


@pytest.mark.parametrize(
    ("bad", "kind", "complaint"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"data": (table()[0], table()[1][1:])}, ValueError, "103 rows"),
        ({"optimizer": dn.Adam}, TypeError, "call it"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(bad, kind, complaint):
    with pytest.raises(kind, match=complaint):
        fit(perceptron(), **bad if RANK == LAST else {})


def test_an_error_in_the_callback_raises_on_all_and_keeps_the_weights(strategy):
    model, one_epoch = perceptron(), perceptron()
    with pytest.raises(KeyError, match="val_typo"):
        fit(model, validation_callback=lambda state: state.metrics["val_typo"], strategy=strategy)
    fit(one_epoch, epochs=1, strategy=strategy)
    assert_identical(arrays_of(model), arrays_of(one_epoch))


def test_every_rank_may_save_to_one_path(shared_folder):
    model = perceptron(seed=RANK)
    fit(model)
    dn.save(model, shared_folder / "model.safetensors")
    assert_identical(arrays_of(dn.load(shared_folder / "model.safetensors")), arrays_of(model))
    dn.world().barrier()
    assert [file.name for file in shared_folder.iterdir()] == ["model.safetensors"]
