import matplotlib
import numpy as np
import pytest
from matplotlib import image, pyplot

import distnet as dn

matplotlib.use("agg")
X = np.random.default_rng(0).normal(size=(40, 3))


def train(cost=None, optimizer=None, **settings):
    cost = cost or dn.Cost(dn.Dense(3, 3), dn.CrossEntropy())
    settings = {"batch_size": 10, "epochs": 3, "validation_data": (X, X.argmax(1)), "progress": False} | settings
    return dn.fit(cost, X, X.argmax(1), optimizer=optimizer or dn.Adam(dn.CosineDecay(0.1, 30)), **settings)


def test_the_frame_has_a_row_for_each_epoch():
    cost, optimizer = dn.Cost(dn.Dense(3, 3), dn.CrossEntropy()), dn.Adam()
    train(cost, optimizer)
    history = train(cost, optimizer, validate_every=3, metrics=["confusion_matrix"])
    frame = history.to_frame()
    assert (frame.index.name, list(frame.index)) == ("epoch", [4, 5, 6])
    assert list(frame["val_loss"]) == history["val_loss"]
    assert list(frame["backward_seconds"]) == history.profile["backward"]
    assert frame.loc[6, "val_confusion_matrix"].shape == (3, 3)


def test_the_plot_shows_loss_metrics_rate_and_time(tmp_path):
    history = train(metrics={r"$\odd$": lambda *_: 1.0, "matrix": "confusion_matrix"})
    panels = {axes.get_title(): axes for axes in history.plot(tmp_path / "run.png").axes}
    assert list(panels) == ["loss", "val_accuracy", r"val_$\odd$", "learning_rate", "seconds, mean over ranks"]
    assert [list(line.get_ydata()) for line in panels["loss"].lines] == [history["loss"], history["val_loss"]]
    assert list(panels["learning_rate"].lines[0].get_ydata()) == history["learning_rate"]
    tops = panels["seconds, mean over ranks"].patches[-1].get_data().values
    np.testing.assert_allclose(tops, history.to_frame().filter(like="_seconds").sum(axis=1))
    assert image.imread(tmp_path / "run.png").std() > 0
    assert not pyplot.get_fignums()


def test_validations_inside_an_epoch_are_plotted_by_step():
    figure = train(epochs=1, validate_every=1, validation_data=None).plot()
    assert pyplot.gcf() is figure
    assert (figure.axes[0].get_xlabel(), list(figure.axes[0].lines[0].get_xdata())) == ("step", [1, 2, 3, 4])
    pyplot.close(figure)


def test_an_empty_history():
    history = train(epochs=0)
    assert history.to_frame().empty
    with pytest.raises(ValueError, match="no epoch"):
        history.plot()
