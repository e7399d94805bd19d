"""Metrics against scikit-learn, over more rows than one block holds."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import distnet as dn

random = np.random.default_rng(0)
ROWS = 2501
SCORES = random.standard_normal((ROWS, 6))
LABELS = (SCORES + random.standard_normal((ROWS, 6)))[:, :5].argmax(1)  # one class never occurs


def evaluate(loss, x, y, wanted, *ending):
    model = dn.Sequential(dn.Identity(), *ending).astype(np.float64)
    return dn.evaluate(dn.Cost(model, loss), x, y, metrics=wanted)


@pytest.mark.parametrize("ending", [(), (dn.Softmax(),)], ids=["logits", "softmax"])
@pytest.mark.parametrize("y", [LABELS, LABELS[:, None], np.eye(6)[LABELS]], ids=["labels", "column", "one-hot"])
def test_classification(y, ending):
    found = evaluate(dn.CrossEntropy(), SCORES, y, [dn.TopKAccuracy(2), "confusion_matrix"], *ending)
    predicted, classes = SCORES.argmax(1), range(6)
    assert found["accuracy"] == metrics.accuracy_score(LABELS, predicted)
    assert found["top_2_accuracy"] == metrics.top_k_accuracy_score(LABELS, SCORES, k=2, labels=classes)
    assert np.array_equal(found["confusion_matrix"], metrics.confusion_matrix(LABELS, predicted, labels=classes))
    assert found["loss"] == pytest.approx(metrics.log_loss(LABELS, softmax(SCORES, 1), labels=classes), rel=1e-12)


def test_each_pixel_is_classified():
    wanted = [dn.TopKAccuracy(3), dn.ConfusionMatrix()]
    found = evaluate(dn.CrossEntropy(), SCORES[:2500].reshape(50, 5, 10, 6), LABELS[:2500].reshape(50, 5, 10), wanted)
    for name, expected in evaluate(dn.CrossEntropy(), SCORES[:2500], LABELS[:2500], wanted).items():
        assert found[name] == pytest.approx(expected)


@pytest.mark.parametrize("ending", [(), (dn.Sigmoid(),)], ids=["logits", "sigmoid"])
def test_binary_classification(ending):
    y, wanted = LABELS == 0, {"auc": lambda p, y: metrics.roc_auc_score(y, p), "matrix": "confusion_matrix"}
    found = evaluate(dn.BinaryCrossEntropy(), SCORES[:, :1], y, wanted, *ending)
    assert found["accuracy"] == metrics.accuracy_score(y, SCORES[:, 0] > 0)
    assert np.array_equal(found["matrix"], metrics.confusion_matrix(y, SCORES[:, 0] > 0))
    assert found["auc"] == metrics.roc_auc_score(y, SCORES[:, 0])
    assert found["loss"] == pytest.approx(metrics.log_loss(y, expit(SCORES[:, 0])), rel=1e-12)
    several = evaluate(dn.BinaryCrossEntropy(), SCORES, np.eye(6)[LABELS], (), *ending)
    assert several["accuracy"] == pytest.approx(1 - metrics.hamming_loss(np.eye(6)[LABELS], SCORES > 0))


@pytest.mark.parametrize("offset", [0, 1e8])
@pytest.mark.parametrize("columns", [0, slice(3)], ids=["one output", "three"])
def test_regression(columns, offset):
    y = SCORES[:, columns] + offset
    x = (y + random.standard_normal(y.shape) * np.array([0.3, 1, 2])[columns]).reshape(ROWS, -1)
    assert evaluate(dn.MSE(), x, y, ["mae", "rmse", "r2"]) == pytest.approx(
        {
            "loss": metrics.mean_squared_error(y, x),
            "mae": metrics.mean_absolute_error(y, x),
            "rmse": np.sqrt(metrics.mean_squared_error(y, x)),
            "r2": metrics.r2_score(y, x),
        },
        rel=1e-9,
    )


def test_r_squared_of_constant_targets():
    x, y = np.full((9, 2), [0.3, 1.3]), np.full((9, 2), 0.3)
    assert evaluate(dn.MSE(), x, y, "r2")["r2"] == 0.5


def test_ties_and_nan_are_not_counted_as_right():
    for scores in (0 * SCORES, np.nan * SCORES):
        assert dn.TopKAccuracy(2).sums(scores, np.full(ROWS, 2)) == (0, ROWS)


def test_own_metrics_get_every_row_and_targets_in_the_shape_of_the_output():
    class Bias(dn.Metric):
        name = "bias"

        def sums(self, prediction, target):
            return (prediction - target).sum(), len(target)

    def median_error(prediction, target):
        return np.median(abs(prediction - target))

    x, y = SCORES[:, :1], SCORES[:, 1]
    found = evaluate(dn.MSE(), x, y, [Bias(), median_error])
    assert found["bias"] == pytest.approx((x[:, 0] - y).mean())
    assert found["median_error"] == metrics.median_absolute_error(y, x)


@pytest.mark.parametrize(
    ("loss", "wanted", "words"),
    [
        (dn.MSE(), ["mae", "mae"], "two figures are called 'mae'"),
        (dn.MSE(), {"loss": "mae"}, "two figures are called 'loss'"),
        (dn.MSE(), [dn.RSquared], "a metric is one of"),
        (dn.BinaryCrossEntropy(), [dn.TopKAccuracy(2)], "with BinaryCrossEntropy use accuracy"),
    ],
)
def test_metrics_that_make_no_sense_are_refused(loss, wanted, words):
    with pytest.raises(ValueError, match=words):
        evaluate(loss, SCORES, SCORES > 0, wanted)
