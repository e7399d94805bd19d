"""Columns, rows and dimensions are matched by name."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import distnet as dn

random = np.random.default_rng(0)
X = pd.DataFrame(random.normal(size=(24, 3)), 100 + np.arange(24), ["mass", "age", "depth"])
Y = pd.DataFrame(random.normal(size=(24, 2)), X.index, ["u", "v"])
WEIGHTS = pd.Series(random.random(24), X.index)
GRID = {"time": pd.date_range("2020-01", periods=24, freq="MS"), "lat": [0.1, 0.2, 0.3], "lon": [5, 6, 7]}
FIELD = xr.DataArray(random.normal(size=(24, 3, 3, 3)), GRID | {"variable": list(X)})
RESULT = xr.DataArray(random.normal(size=(24, 3, 3, 2)), GRID | {"variable": list(Y)})


def new_cost(*first):
    return dn.Cost(dn.Sequential(*first, dn.Dense(3, 2)).astype(np.float64).initialize(0), dn.MSE())


def fit(cost, x, y=None, **settings):
    return dn.fit(cost, x, y, optimizer=dn.SGD(0.1), batch_size=8, epochs=1, progress=False, **settings)


def reordered(data):
    if isinstance(data, pd.DataFrame):
        return data.iloc[:, ::-1]
    data = data.assign_coords(lat=data.lat.astype(np.float32))
    return data.isel(lat=slice(None, None, -1), variable=slice(None, None, -1)).transpose(
        "lon", "variable", "time", ...
    )


WAYS = {
    "fit": lambda cost, x, y: fit(cost, x, y)["loss"],
    "Trainer": lambda cost, x, y: dn.Trainer(cost, dn.SGD()).step(x, y),
    "evaluate": lambda cost, x, y: dn.evaluate(cost, x, y),
    "LocalShard": lambda cost, x, y: dn.evaluate(cost, dn.LocalShard(x, y)),
    "predict": lambda cost, x, y: dn.predict(cost.estimator, x),
    "wrapped": lambda cost, x, y: dn.predict(dn.Sequential(cost.estimator, dn.Tanh()), x),
    "output": lambda cost, x, y: cost.estimator.output(x),
    "gradients": lambda cost, x, y: cost.gradients(x, y),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(("x", "y"), [(X, Y), (FIELD, RESULT)], ids=["pandas", "xarray"])
def test_a_model_remembers_its_names(x, y, way):
    named, plain = new_cost(), new_cost()
    fit(named, x, y)
    fit(plain, x.to_numpy(), y.to_numpy())
    named.estimator.input_names = json.loads(json.dumps(named.estimator.input_names))
    np.testing.assert_equal(way(named, reordered(x), reordered(y)), way(plain, x.to_numpy(), y.to_numpy()))


@pytest.mark.parametrize(("x", "y"), [(X, Y), (FIELD, RESULT)], ids=["pandas", "xarray"])
def test_validation_data_and_parts_follow_the_first_names(x, y):
    expected = fit(new_cost(), x.to_numpy(), y.to_numpy(), validation_data=(x.to_numpy(), y.to_numpy()))
    assert fit(new_cost(), x, y, validation_data=(reordered(x), reordered(y))) == expected
    x_parts, y_parts = (dn.Concatenated(each[:9], reordered(each[9:])) for each in (x, y))
    assert fit(new_cost(), x_parts, y_parts, validation_data=(x, y)) == expected


def test_other_columns_are_left_out_and_unnamed_ones_go_by_position():
    fit(cost := new_cost(), X, Y)
    expected = cost.estimator.output(X.to_numpy())
    rows = [row for _, row in reordered(X).iterrows()]
    for x in (reordered(X).assign(town="Oslo"), pd.DataFrame(X.to_numpy()), rows, dn.Concatenated(reordered(X))):
        np.testing.assert_array_equal(dn.predict(cost.estimator, x), expected)
    fit(cost, pd.DataFrame(X.to_numpy()), Y.to_numpy())
    assert cost.estimator.input_names["inputs"] == [{"columns": list(X)}]


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (X.rename(columns={"age": "Age"}), "lacks the column 'age'"),
        (pd.concat([X, X["age"]], axis=1), "'age' is used twice"),
        (FIELD.assign_coords(variable=["a", "b", "c"]), "lacks the columns 'mass'"),
    ],
)
def test_columns_that_cannot_be_matched_are_refused(x, words):
    fit(cost := new_cost(), X, Y)
    with pytest.raises(ValueError, match=words):
        dn.predict(cost.estimator, x)


def test_another_region_of_a_grid_is_turned_the_same_way_up():
    fit(cost := new_cost(), FIELD, RESULT)
    other = FIELD[:, :2].assign_coords(lat=[50, 40]).rename(lon="longitude")
    expected = cost.estimator.output(other.values[:, ::-1])
    np.testing.assert_array_equal(dn.predict(cost.estimator, other.transpose("time", "longitude", ...)), expected)


def test_standardize_knows_the_columns_that_it_measured():
    named, plain = (new_cost(dn.Standardize.from_data(x)) for x in (X * [1, 5, 9], X.to_numpy() * [1, 5, 9]))
    assert fit(named, reordered(X), Y) == fit(plain, X.to_numpy(), Y)


def test_a_transform_may_drop_columns():
    wide = X.assign(noise=1.0)
    found = fit(new_cost(), wide, Y, transform=lambda x, y, _: (x[:, :3], y), validation_data=(X, Y))
    assert found == fit(new_cost(), X, Y, validation_data=(X, Y))


def test_names_outlast_a_crop():
    fit(cost := new_cost(), FIELD, RESULT, transform=lambda x, y, _: (x[:, 1:], y[:, 1:]))
    np.testing.assert_array_equal(dn.predict(cost.estimator, reordered(FIELD)), cost.estimator.output(FIELD.values))


def test_rows_are_paired_by_their_labels():
    order = random.permutation(24)
    expected = dn.evaluate(new_cost(), X.to_numpy(), Y.to_numpy(), sample_weight=WEIGHTS.to_numpy())
    assert dn.evaluate(new_cost(), X, Y.iloc[order], sample_weight=WEIGHTS[::-1]) == expected
    parts = dn.Concatenated(X[:9], X[9:]), dn.Concatenated(Y[:9], Y[9:][::-1])
    assert dn.evaluate(new_cost(), *parts, sample_weight=WEIGHTS.to_numpy()) == expected
    assert dn.evaluate(new_cost(), FIELD, RESULT[order]) == dn.evaluate(new_cost(), FIELD.values, RESULT.values)


@pytest.mark.parametrize(
    ("x", "y"),
    [(X.reset_index(drop=True).sort_values("age"), Y.reset_index(drop=True)), (X[:12], Y[12:]), (X[1:], Y[:-1])],
    ids=["sorted or renumbered", "other rows", "one row off"],
)
def test_indexes_that_leave_the_pairs_in_doubt_are_refused(x, y):
    with pytest.raises(ValueError, match="indexes of x and y disagree"):
        fit(new_cost(), x, y)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (FIELD[:-2], RESULT[2:]),
        (X.set_index(GRID["time"])[:-1], Y.set_index(GRID["time"])[1:]),
        (X.reset_index(drop=True), Y.set_index(GRID["time"])),
    ],
    ids=["xarray forecast", "pandas forecast", "no labels"],
)
def test_forecasts_and_unlabelled_rows_go_by_position(x, y):
    assert dn.evaluate(new_cost(), x, y) == dn.evaluate(new_cost(), x.to_numpy(), y.to_numpy())


@pytest.mark.parametrize(
    "weights",
    [FIELD.lat, FIELD.lon, abs(FIELD[0, ::-1, :, 0]).T, abs(FIELD[:, 0, :, 0]).T],
    ids=["lat", "lon", "map", "lon and time"],
)
def test_targets_follow_the_inputs_grid_and_weights_broadcast_by_name(weights):
    y = RESULT.where(RESULT < 1)
    errors = (y - new_cost().estimator.output(FIELD.values)) ** 2
    found = dn.evaluate(new_cost(), FIELD, y[:, ::-1].transpose("lon", "time", ...), sample_weight=weights)
    assert found["loss"] == pytest.approx(errors.weighted(weights.drop_vars("variable", errors="ignore")).mean().item())
