"""Weights and masks count in the loss, the metrics and the statistics, and what they leave out may hold anything."""

import collections
import tracemalloc

import dask.array
import numpy as np
import pytest
from sklearn import metrics
from support.rows import Counting

import distnet as dn

random = np.random.default_rng(0)
X, Y = random.normal(size=(40, 3, 5, 2)), random.normal(size=(40, 3, 5, 2))
LABELS, GRADED = random.integers(2, size=(40, 3, 5)), random.integers(4, size=(40, 3, 5)) / 2
GAPS = random.random(Y.shape) < 0.3
GAPS[:12] = False  # the first rows give no sign of a mask
SEA = GRADED[0]


def model():
    return dn.Dense(2, 2).astype(np.float64).initialize(0)


def trained(y, loss=None, x=X, **settings):
    cost = dn.Cost(model(), loss or dn.MSE())
    dn.fit(cost, x, y, optimizer=dn.SGD(0.1), batch_size=8, epochs=2, progress=False, **settings)
    return cost.estimator.parameters["weight"]


def evaluate(x, y, wanted, weights=None, loss=None):
    cost = dn.Cost(dn.Sequential(dn.Identity()).astype(np.float64), loss or dn.MSE())
    return dn.evaluate(cost, x, y, metrics=wanted, sample_weight=weights)


def masked(values, mask, hidden=1e20):
    return np.ma.MaskedArray(np.where(mask, hidden, values), mask)


class MaskedRows(Counting):
    def read(self, rows):
        return list(self.array[rows])


MASKED = {
    "array": lambda y: y,
    "list of rows": list,
    "nested lists": lambda y: [[[list(pixel) for pixel in line] for line in row] for row in y],
    "deque": collections.deque,
    "Dask": lambda y: dask.array.from_array(y, chunks=7, asarray=False),
    "source": Counting,
    "chunked source": lambda y: Counting(y, 6),
    "source of lists": MaskedRows,
    "parts": lambda y: dn.Concatenated(y[:12].data, y[12:30], Counting(y[30:])),
}


@pytest.mark.parametrize("form", MASKED.values(), ids=MASKED)
def test_a_masked_target_has_weight_zero(form):
    y = form(masked(Y, GAPS, np.nan))
    assert trained(y, shuffle=False) == pytest.approx(trained(Y, sample_weight=~GAPS, shuffle=False), abs=1e-12)
    weights = GRADED[..., None] * ~GAPS
    found = evaluate(X, y, "mae", GRADED)
    assert found["loss"] == pytest.approx(np.average((X - Y) ** 2, weights=weights))
    assert found["mae"] == pytest.approx(np.average(abs(X - Y), weights=weights))
    assert dn.Trainer(dn.Cost(model(), dn.MSE()), dn.SGD()).step(X, y) == pytest.approx(
        ((model().output(X) - Y)[~GAPS] ** 2).mean()
    )


@pytest.mark.parametrize("form", MASKED.values(), ids=MASKED)
def test_masked_inputs_are_refused_and_left_out_of_statistics(form):
    x = masked(X, GAPS)
    for call in (lambda: trained(Y, x=form(x)), lambda: dn.predict(model(), form(x))):
        with pytest.raises(ValueError, match="masked entries"):
            call()
    if not isinstance(form(x), dn.Source):
        with pytest.raises(ValueError, match=r"masked entries .* row 12"):
            model().output(form(x))
    found = dn.Standardize.from_data(form(x)).buffers
    assert found["mean"] == pytest.approx([X[..., c][~GAPS[..., c]].mean() for c in range(2)])
    assert found["scale"] == pytest.approx([X[..., c][~GAPS[..., c]].std() for c in range(2)])


def test_a_masked_weight_is_zero():
    assert np.array_equal(trained(Y, sample_weight=masked(GRADED, GRADED == 0)), trained(Y, sample_weight=GRADED))


@pytest.mark.parametrize("weights", [SEA[None], SEA, SEA[..., None], SEA[None, :, :1], GRADED[:, :1]], ids=np.shape)
def test_weights_broadcast(weights):
    whole = np.broadcast_to(weights.squeeze(-1) if weights.shape == (3, 5, 1) else weights, GRADED.shape).copy()
    assert trained(Y, sample_weight=weights) == pytest.approx(trained(Y, sample_weight=whole), abs=1e-12)
    assert evaluate(X, Y, ["rmse", "r2"], weights) == pytest.approx(evaluate(X, Y, ["rmse", "r2"], whole))


def test_one_map_is_not_copied_for_each_row():
    x, sea = np.zeros((3000, 32, 32, 2), np.uint8), np.ones((32, 32))
    trained(x[:8], x=x[:8], sample_weight=sea)
    tracemalloc.start()
    trained(x, x=x, sample_weight=sea, max_steps=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(x) * sea.nbytes / 3


def test_a_map_that_fits_in_two_ways_is_refused():
    with pytest.raises(dn.ShapeError, match=r"more than one way.*sample_weight\[None\]"):
        evaluate(X[:3, :, :3], Y[:3, :, :3], (), SEA[:, :3])


@pytest.mark.parametrize("hidden", [255, -100, np.nan, 1e20])
def test_a_label_of_weight_zero_may_be_anything(hidden):
    y, loss = np.where(GRADED > 0, LABELS, hidden), dn.CrossEntropy()
    found = trained(y, loss, sample_weight=GRADED, validation_data=(X, y, GRADED), metrics=["confusion_matrix"])
    assert np.array_equal(found, trained(LABELS, loss, sample_weight=GRADED))
    with pytest.raises(ValueError, match=r"out of range|NaN"):
        trained(y, loss, sample_weight=GRADED + (np.arange(40) == 39)[:, None, None])


def test_regression_metrics_agree_with_scikit_learn_over_many_blocks():
    x, y, weights = *random.normal(1e8, size=(2, 5001, 3)), random.integers(3, size=5001) * 0.7
    weights[:1500] = 0
    found = evaluate(x, np.where(weights[:, None] > 0, y, -999), ["mae", "rmse", "r2"], weights)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(y, x, sample_weight=weights))
    assert found["rmse"] == pytest.approx(metrics.mean_squared_error(y, x, sample_weight=weights) ** 0.5)
    assert found["r2"] == pytest.approx(metrics.r2_score(y, x, sample_weight=weights))


def test_r_squared_leaves_out_an_output_that_is_always_masked():
    x, y, gaps = X[:, 0, 0], Y[:, 0, 0], GAPS[:, 0, 0] | [False, True]
    expected = metrics.r2_score(y[~gaps[:, 0], 0], x[~gaps[:, 0], 0])
    assert evaluate(x, masked(y, gaps), "r2")["r2"] == pytest.approx(expected)


@pytest.mark.parametrize("one_hot", [False, True])
def test_classification_metrics_agree_with_scikit_learn(one_hot):
    x, labels = random.normal(size=(40, 3, 5, 4)), random.integers(4, size=(40, 3, 5))
    wanted = [dn.TopKAccuracy(2), "confusion_matrix"]
    found = evaluate(x, np.eye(4)[labels] if one_hot else labels, wanted, GRADED, dn.CrossEntropy())
    true, scores, weights = labels.ravel(), x.reshape(-1, 4), {"sample_weight": GRADED.ravel()}
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(true, scores.argmax(1), **weights))
    assert found["top_2_accuracy"] == pytest.approx(metrics.top_k_accuracy_score(true, scores, k=2, **weights))
    assert found["confusion_matrix"] == pytest.approx(metrics.confusion_matrix(true, scores.argmax(1), **weights))


class Bias(dn.Metric):
    def sums(self, prediction, target):
        return (prediction - target).sum(), target.size


class WeightedBias(dn.Metric):
    def sums(self, prediction, target, weights):
        return (weights * (prediction - target)).sum(), weights.sum()


class ChannelBias(dn.Metric):
    def sums(self, prediction, target):
        return (prediction - target).sum((0, 1, 2)), target[..., 0].size


@pytest.mark.parametrize("weights", [GRADED[:, 0, 0], GRADED, GRADED[..., None] * ~GAPS], ids=np.shape)
def test_own_metrics_take_weights_or_never_see_weight_zero(weights):
    spread = np.broadcast_to(weights.reshape(weights.shape + (1,) * (4 - weights.ndim)), Y.shape)
    wanted = {
        "plain": Bias(),
        "weighted": WeightedBias(),
        "median": lambda prediction, target: np.median(prediction - target),
        "function": lambda prediction, target, weights: np.average(prediction - target, weights=weights),
    }
    found = evaluate(X, np.where(spread > 0, Y, 1e6), wanted, weights)
    assert found["plain"] == pytest.approx((X - Y)[spread > 0].mean())
    assert found["median"] == np.median((X - Y)[spread > 0])
    assert [found["weighted"], found["function"]] == pytest.approx([np.average(X - Y, weights=spread)] * 2)


def test_scikit_learns_functions_get_sample_weight():
    found = evaluate(X, Y, [metrics.mean_absolute_error], GRADED)
    assert found["mean_absolute_error"] == pytest.approx(evaluate(X, Y, "mae", GRADED)["mae"])


def test_a_metric_may_be_a_vector():
    wanted = {"class": ChannelBias(), "function": lambda prediction, target: (prediction - target).mean(0)}
    found = evaluate(X, Y, wanted, GRADED)
    assert found["class"] == pytest.approx((X - Y)[GRADED > 0].mean(0))
    assert found["function"] == pytest.approx(found["class"])
    with pytest.raises(ValueError, match="some outputs have weight 0"):
        evaluate(X, masked(Y, GAPS), [ChannelBias()])
    with pytest.raises(TypeError, match="must return a number"):
        evaluate(X, Y, [lambda prediction, target: None])


def test_metrics_of_nothing_are_nan():
    found = evaluate(X, Y, ["rmse", "r2", Bias(), np.subtract], np.zeros(40))
    assert found.pop("loss") == 0
    assert np.isnan(list(found.values())).all()


def flip(array, random):
    chosen = (random.uniform() < 0.5).reshape(-1, *(1,) * (array.ndim - 1))
    return np.where(chosen, array[:, :, ::-1], array)


def shift(array, random):
    return np.pad(array, [(0, 0), (0, 0), (1, 0), (0, 0)])[:, :, :-1]


MOVES = {"none": lambda array, random: array, "flip": flip, "crop": lambda array, random: array[:, 1:], "pad": shift}
CHANGES = {"same values": lambda y: y, "other values": lambda y: np.tanh(1 - 2 * y)}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_weights_and_masks_move_with_their_targets(move, change):
    def implicit(x, y, random):
        both = move(np.concatenate([x, y], -1), random)
        return both[..., :2], change(both[..., 2:])

    def explicit(x, y, weights, random):
        x, y, weights = np.split(move(np.concatenate([x, y, weights], -1), random), 3, -1)
        return x, change(y), weights

    found = trained(masked(Y, GAPS), sample_weight=GRADED, transform=implicit)
    assert found == pytest.approx(trained(Y, sample_weight=GRADED[..., None] * ~GAPS, transform=explicit), abs=1e-12)


def test_a_rows_padding_weighs_the_same_whichever_rows_share_its_batch():
    def run(y, **settings):
        return trained(y, transform=lambda x, y, _: (shift(x, _), shift(y, _)), shuffle=False, max_steps=1, **settings)

    assert run(masked(Y, GAPS)) == pytest.approx(run(Y), abs=1e-12)  # the first batch has no gaps


def test_labels_that_are_flipped_and_made_one_hot_keep_their_weights():
    found = trained(
        LABELS, dn.CrossEntropy(), sample_weight=GRADED, transform=lambda x, y, _: (x[:, ::-1], np.eye(2)[y[:, ::-1]])
    )
    assert found == pytest.approx(trained(LABELS, dn.CrossEntropy(), sample_weight=GRADED), abs=1e-12)


def test_a_target_interpolated_from_a_masked_one_has_weight_zero():
    def halfway(array):
        return (array[:, 1:] + array[:, :-1]) / 2

    found = trained(masked(Y, GAPS), transform=lambda x, y, _: (halfway(x), halfway(y)))
    assert found == pytest.approx(trained(halfway(masked(Y, GAPS)), x=halfway(X)), abs=1e-12)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x, y, _: (x, x),
        lambda x, y, _: (x[:, 1:], y[:, 1:] + y[:, :-1]),
        lambda x, y, _: (x + random.normal(size=x.shape), y[:, random.permutation(3)] + 1),
    ],
    ids=["new targets", "blend", "own random numbers"],
)
def test_a_transform_that_weights_cannot_follow_is_refused(transform):
    with pytest.raises(ValueError, match=r"Write transform\(x, y, weights, random\)"):
        trained(Y, sample_weight=GRADED, transform=transform)
