"""Windows over series, points that are drawn anew, part of a file, and dropout at prediction time."""

import numpy as np
import pytest
from support.objectives import POINTS, VALUES, network, train
from support.problems import assert_close, assert_identical

import distnet as dn

SERIES = [np.random.default_rng(steps).normal(size=(steps, 2)) for steps in (17, 3, 12)]


class Chunked(dn.Source):
    def __init__(self, array):
        self.array, self.shape, self.dtype, self.chunk_rows = array, array.shape, array.dtype, 5

    def read(self, rows):
        return self.array[rows]


def cut_out(inputs, targets, stride=1, gap=0):
    span = max(inputs, inputs + gap + targets)
    whole = np.array([each[at : at + span] for each in SERIES for at in range(0, len(each) - span + 1, stride)])
    return whole[:, :inputs], whole[:, inputs + gap :][:, :targets]


@pytest.mark.parametrize("settings", [{}, {"stride": 3, "gap": 2}, {"gap": -3}])
def test_windows_stay_inside_each_series(settings, tmp_path):
    np.save(path := tmp_path / "last.npy", SERIES[2])
    for series in (SERIES, dn.Concatenated(dn.Concatenated(Chunked(SERIES[0]), SERIES[1]), path)):
        for source, expected in zip(dn.Windows(series, 3, 2, **settings), cut_out(3, 2, **settings), strict=True):
            assert np.array_equal(source.read_range(0, len(source)), expected)
            assert np.array_equal(source.read(np.array([0, len(source) - 1])), expected[[0, -1]])


def test_training_on_windows_is_training_on_their_copies(tmp_path):
    def run(*data, **settings):
        return train(dn.Cost(network(2), dn.MSE()), *data, **settings)

    windows, copies = dn.Windows(SERIES, 2, 2), cut_out(2, 2)
    assert_close(run(windows, validation_data=windows, checkpoint=tmp_path), run(*copies, validation_data=copies))
    assert_close(run(*dn.Windows([*map(Chunked, SERIES)], 2, 2), batch_size=99), run(*copies, batch_size=99))
    with pytest.raises(dn.MismatchError, match="values of y"):
        run(
            dn.Windows(SERIES, 2, 2, target_series=[-each for each in SERIES]),
            validation_data=windows,
            checkpoint=tmp_path,
        )


def test_windows_that_cannot_be_cut_are_refused():
    with pytest.raises(ValueError, match="spans 18 steps"):
        dn.Windows(SERIES, 17)
    with pytest.raises(ValueError, match="they must match"):
        dn.Windows(SERIES, 2, target_series=SERIES[::-1])


def test_points_are_uniform_in_their_box_and_new_at_each_step():
    seen, box = [], dn.RandomPoints([-1, 2], [1, 6], 300)
    cost, transform = (
        dn.Objective(network(), lambda m, x: m(x[0] + x[1]) ** 2),
        lambda x, _: seen.append(np.hstack(x)) or x,
    )
    found = train(cost, (box, box), batch_size=100, epochs=10, transform=transform, validation_data=(box, box))
    points = np.concatenate(seen[1:])
    assert len(np.unique(points)) == 3000 * 4
    assert np.allclose(np.quantile(points[:, :2], [0, 0.25, 1], 0), [[-1, 2], [-0.5, 3], [1, 6]], atol=0.1)
    assert np.allclose(np.corrcoef(points.T), np.eye(4), atol=0.06)
    assert found["val_loss"][-1] == dn.evaluate(cost, (box, box))["loss"]
    with dn.Trainer(cost, dn.SGD(1e-300)) as trainer:
        assert trainer.step((box, box)) != pytest.approx(trainer.step((box, box)))


def test_a_resume_draws_the_same_points(tmp_path):
    def run(high=1, **settings):
        return train(dn.Objective(network(), lambda m, x: m(x) ** 2), dn.RandomPoints([0, 0], high, 20), **settings)

    run(checkpoint=tmp_path, max_steps=4)
    assert_identical(run(checkpoint=tmp_path), run())
    with pytest.raises(dn.MismatchError, match="values of x"):
        run(2, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="low at most high"):
        run(-1)


def test_part_of_a_file_loads_into_a_model_with_a_new_head(tmp_path):
    train(dn.Cost(old := network(), dn.MSE()), POINTS, VALUES)
    dn.save(old, path := tmp_path / "old.safetensors")
    expected = dict(old.parameters) | {name: network(3).parameters[name] for name in ("2.weight", "2.bias")}
    assert_identical(dict(dn.load(path, network(3), only="0.*").parameters), expected)
    assert_identical(dict(dn.load(path, network(3), skip=["2.*"]).parameters), expected)
    with pytest.raises(dn.ShapeError, match=r"'2\.bias' has shape"):
        dn.load(path, network(3), only="*.bias")
    with pytest.raises(ValueError, match="matches no parameter"):
        dn.load(path, network(3), only="body.*")


def test_dropout_at_prediction_time_leaves_batch_norm_alone():
    model, x = dn.Sequential(dn.BatchNorm(2), dn.Dropout(0.25)), np.full((2100, 2), 3, np.float32)
    drawn = dn.predict(model, x, dropout=True)
    assert np.allclose(drawn[drawn != 0], 4, atol=1e-3) and np.mean(drawn == 0) == pytest.approx(0.25, abs=0.03)
    assert not np.array_equal(drawn[:1024], drawn[1024:2048])
    assert np.array_equal(drawn[:1], dn.predict(model, x[:1], dropout=True, seed=0))
    assert not np.array_equal(drawn, dn.predict(model, x, dropout=True, seed=1))
    assert dn.evaluate(dn.Cost(model, dn.MSE()), x, drawn, dropout=True)["loss"] < 1e-10
    assert np.allclose(dn.predict(model, x), 3, atol=1e-3)
