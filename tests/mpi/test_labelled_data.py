"""Masks, weights and names on real ranks."""

import numpy as np
import pandas as pd
import pytest
from mpi4py import MPI
from sklearn.metrics import r2_score
from support.rows import Counting, classes, classifier, flat, trained

import distnet as dn

pytestmark = pytest.mark.mpi
WORLD, ALONE = MPI.COMM_WORLD, MPI.COMM_SELF
X, LABELS = classes()
Y = np.ma.MaskedArray(X[:, :3] + 1000, (X[:, 3:] > 4) & (np.arange(203) < 50)[:, None])  # few ranks see a mask
OWN = np.array_split(np.arange(203), WORLD.size)[WORLD.rank]


class Bias(dn.Metric):
    def sums(self, prediction, target):
        return (prediction - target).sum(), target.size


def regression():
    return dn.Cost(classifier().estimator, dn.MSE())


def test_masks_move_alike_on_any_number_of_ranks():
    def swap(x, y, random):
        return x, np.where(random.uniform(shape=1) < 0.5, -y[:, ::-1], y)

    def run(transform, **settings):
        settings |= {"optimizer": dn.Adam(), "batch_size": 101, "epochs": 2, "shuffle": False, "progress": False}
        dn.fit(cost := regression(), X, Counting(Y), transform=transform, **settings)
        return flat(cost)

    for transform in (None, swap):
        np.testing.assert_allclose(run(transform), run(transform, comm=ALONE), atol=1e-12)


@pytest.mark.parametrize("is_local", [False, True])
def test_metrics_leave_out_what_is_masked(is_local):
    cost, y = regression(), np.ma.masked_where(Y.mask | (np.arange(203) > 100)[:, None], Y)
    wanted = {"r2": "r2", "bias": Bias(), "median": lambda prediction, target: np.median(prediction - target)}
    found = dn.evaluate(cost, *([dn.LocalShard(X[OWN], y[OWN])] if is_local else [X, y]), metrics=wanted)
    prediction = cost.estimator.output(X)
    errors = (prediction - y).compressed()
    scores = [r2_score(y[:, c].compressed(), prediction[~y.mask[:, c], c]) for c in range(3)]
    assert found == pytest.approx(
        {"loss": (errors**2).mean(), "r2": np.mean(scores), "bias": errors.mean(), "median": np.median(errors)}
    )


def test_shards_take_the_first_ones_order_of_columns():
    frame = pd.DataFrame(X[OWN], columns=list("abcdef"))
    own = frame[np.roll(frame.columns, WORLD.rank)]
    np.testing.assert_array_equal(trained(dn.LocalShard(own, LABELS[OWN])), trained(dn.LocalShard(X[OWN], LABELS[OWN])))
    odd = frame.rename(columns={"a": "z"}) if WORLD.rank == 1 else frame
    with pytest.raises((ValueError, dn.RankError), match="lacks the column 'a'"):
        trained(dn.LocalShard(odd, LABELS[OWN]))


def test_an_empty_shard_needs_no_mask_and_no_names():
    frame = pd.DataFrame(X, columns=list("abcdef"))
    shard = dn.LocalShard(frame, Y, np.array([[1.0, 2, 0]])) if WORLD.rank == 1 else dn.LocalShard([], [])
    expected = dn.evaluate(regression(), X, Y, sample_weight=np.tile([1.0, 2, 0], (203, 1)), metrics="mae", comm=ALONE)
    assert dn.evaluate(regression(), shard, metrics="mae") == pytest.approx(expected)


def test_a_masked_input_on_one_rank_ends_all():
    x = np.ma.masked_where(np.arange(X.size).reshape(X.shape) == 700, X)
    with pytest.raises((ValueError, dn.RankError), match=r"masked entries .* row 116"):
        dn.predict(classifier().estimator, Counting(x))


def test_netcdf_variables_and_xarrays_are_shared(tmp_path):
    import netCDF4
    import xarray as xr

    def load():
        xr.Dataset({"y": (("time", "output"), Y)}).to_netcdf(
            path := tmp_path / "y.nc", encoding={"y": {"_FillValue": 0}}
        )
        return netCDF4.Dataset(path)["y"], xr.open_dataset(path)["y"]

    masked, labelled = dn.shared(load)
    assert masked.tolist() == Y.tolist()
    assert labelled.dims == ("time", "output")
    assert labelled.to_masked_array().tolist() == Y.tolist()
    assert not any(array.flags.writeable for array in (masked.data, masked.mask, labelled.values))


def test_a_masked_input_met_in_training_ends_every_rank_and_keeps_the_steps_before():
    x, cost = np.ma.masked_where(np.arange(X.size).reshape(X.shape) == 603, X), classifier()
    with pytest.raises(dn.NonFiniteError, match=r"step 4 .* masked entries .* row 100"):
        dn.fit(cost, Counting(x), LABELS, optimizer=dn.Adam(0.01), batch_size=32, epochs=1, shuffle=False)
    np.testing.assert_allclose(flat(cost), trained(X, LABELS, shuffle=False, max_steps=3), atol=1e-13)
