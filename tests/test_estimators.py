import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits, make_classification, make_friedman1
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import distnet as dn

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
DIGITS, LABELS = load_digits(return_X_y=True)
WORDS = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])[LABELS]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")  # for arrays other than NumPy's
@pytest.mark.parametrize("kind", ["DistnetClassifier", "DistnetRegressor"])
def test_check_estimator_with_default_settings(kind):
    results = check_estimator(getattr(dn, kind)(), on_fail=None)
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in results) > 50


def test_a_grid_search_over_a_pipeline_with_text_labels():
    pipeline = make_pipeline(StandardScaler(), dn.DistnetClassifier(max_iter=20, random_state=0))
    grid = {"distnetclassifier__hidden_layer_sizes": [1, (64, 32)], "distnetclassifier__dropout": [0, 0.2]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(pd.DataFrame(DIGITS), pd.Series(WORDS))
    assert search.best_params_["distnetclassifier__hidden_layer_sizes"] == (64, 32)
    assert len(set(search.cv_results_["mean_test_score"][[1, 3]])) == 2  # dropout does something
    assert (search.predict(DIGITS) == WORDS).mean() > 0.95
    assert np.array_equal(pickle.loads(pickle.dumps(search)).predict_proba(DIGITS), search.predict_proba(DIGITS))


def test_the_regressor_learns_several_targets():
    x, y = make_friedman1(600, random_state=0)
    y = StandardScaler().fit_transform(np.stack([y, x[:, 0] * x[:, 1]], 1))
    regressor = dn.DistnetRegressor((64, 64), learning_rate_init=0.01, early_stopping=True, random_state=0)
    assert regressor.fit(x[:500], y[:500]).score(x[500:], y[500:]) > 0.9
    assert regressor.n_iter_ < 200


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_steps_are_those_of_mlp_classifier(solver):
    x, y, settings = DIGITS[:400] / 16, LABELS[:400], {"solver": solver, "alpha": 0.5, "shuffle": False}
    ours = dn.DistnetClassifier(8, **settings, dtype=np.float64, learning_rate_init=1e-300).partial_fit(
        x, y, classes=range(10)
    )
    theirs = MLPClassifier((8,), **settings).partial_fit(x, y, classes=range(10))
    for index, layer in enumerate(ours.model_.layers[::2]):
        theirs.coefs_[index][...], theirs.intercepts_[index][...] = layer.parameters.values()
    del theirs._optimizer
    ours.set_params(learning_rate_init=1e-3)._optimizer = ours._new_optimizer()
    for _ in range(5):
        ours.partial_fit(x, y), theirs.partial_fit(x, y)
    # Adam's epsilon stands inside the bias correction there.
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-4 if solver == "adam" else 1e-12)


def test_class_weights_find_the_rare_class():
    x, y = make_classification(2000, 4, weights=[0.95], class_sep=0.5, random_state=0)
    y = np.array(["common", "rare"])[y]

    def recall(class_weight):
        classifier = dn.DistnetClassifier(16, class_weight=class_weight, max_iter=30, random_state=0)
        return (classifier.fit(x, y).predict(x[y == "rare"]) == "rare").mean()

    assert min(recall("balanced"), recall({"rare": 19})) > recall(None) + 0.3
    with pytest.raises(ValueError, match="class_weight"):
        recall({"Rare": 19})


def test_sparse_rows_give_the_dense_result():
    x = OneHotEncoder().fit_transform(DIGITS[:300, 20:30])
    classifier = dn.DistnetClassifier(max_iter=3, random_state=0, early_stopping=True)
    found = clone(classifier).fit(x, LABELS[:300]).predict_proba(x)
    np.testing.assert_allclose(found, classifier.fit(x.toarray(), LABELS[:300]).predict_proba(x.toarray()), atol=1e-12)


def test_a_warm_start_goes_on_after_pickling():
    settings = {"random_state": 0, "dropout": 0.1, "warm_start": True}
    half = dn.DistnetClassifier(max_iter=2, **settings).fit(DIGITS, WORDS)
    continued = pickle.loads(pickle.dumps(half)).fit(DIGITS, WORDS)
    assert continued.loss_curve_ == dn.DistnetClassifier(max_iter=4, **settings).fit(DIGITS, WORDS).loss_curve_


@pytest.mark.parametrize(
    ("rows", "given", "setting", "trained"),
    [(100, "d", "auto", "d"), (100, "f", "auto", "f"), (900, "d", "auto", "f"), (900, "f", "float64", "d")],
)
def test_the_type_of_the_model_and_of_its_predictions(rows, given, setting, trained):
    x = DIGITS[:rows].astype(given)
    regressor = dn.DistnetRegressor(max_iter=1, dtype=setting).fit(x, LABELS[:rows])
    assert (regressor.model_.dtype, regressor.predict(x).dtype) == (trained, given)


def test_an_unfinished_fit_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=1") as caught:
        dn.DistnetClassifier(max_iter=1).fit(DIGITS, LABELS)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "setting",
    [{"activation": "swish"}, {"solver": "lbfgs"}, {"dropout": 1}, {"hidden_layer_sizes": (0,)}, {"max_iter": 0}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        dn.DistnetRegressor(**setting).fit(DIGITS, LABELS)
