"""What `Standardize.from_data` measures."""

import numpy as np
import pandas as pd
import pytest
from support.rows import Counting

from distnet.data import statistics
from distnet.data.statistics import channel_statistics

STEPS = np.arange(2000)


@pytest.mark.parametrize(
    "column",
    [1.7e9 + STEPS / 3, 1.7e9 + STEPS / 1e6, 1e-30 * STEPS, 2**40 + STEPS % 2, np.float32(1000 + (STEPS == 7) / 100)],
    ids=["seconds", "microseconds", "tiny", "integers", "one outlier"],
)
def test_small_differences_keep_their_scale(column, monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK_VALUES", 300)
    moved = column.astype(np.float64) - float(column[0])
    mean, scale = channel_statistics(Counting(column[:, None], 70))
    assert mean == pytest.approx(float(column[0]) + moved.mean(), rel=1e-14, abs=0)
    assert scale == pytest.approx(moved.std(), rel=1e-9, abs=0)


def test_rounding_is_judged_by_each_columns_own_type():
    single, double = (np.where(STEPS % 2, kind(0.3), np.nextafter(kind(0.3), kind(1))) for kind in (np.float32, float))
    frame = pd.DataFrame({"single": single, "double": double, "zero": 0 * STEPS, "real": single.astype(float)})
    assert channel_statistics(frame)[1] == pytest.approx([1, 1, 1, frame["real"].std(ddof=0)], rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.ma.masked_equal([[1, 0], [2, 0]], 0), "channel 1 of x is masked"),
        ([[1, np.nan]], "channel 1 of x holds NaN"),
    ],
)
def test_a_channel_without_statistics_is_named(x, words):
    with pytest.raises(ValueError, match=words):
        channel_statistics(x)
