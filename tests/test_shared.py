"""`dn.shared` in one process behaves as it does on many ranks."""

import numpy as np
import pytest

import distnet as dn


def test_arrays_are_read_only_views_and_the_originals_stay_writable():
    array = np.arange(6.0)
    view = dn.shared(lambda: {"rows": [array]})["rows"][0]
    assert np.shares_memory(view, array)
    assert array.flags.writeable
    assert not view.flags.writeable


def test_open_files_are_read_whole(tmp_path):
    import h5py

    np.savez(tmp_path / "rows.npz", x=np.arange(3))
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["train/x"] = np.arange(4)
        archive, tree = dn.shared(lambda: (np.load(tmp_path / "rows.npz"), file))
    assert archive["x"].tolist() == [0, 1, 2]
    assert tree["train"]["x"].tolist() == [0, 1, 2, 3]


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="takes a function"):
        dn.shared(np.arange(3))
    with pytest.raises(TypeError, match="can be pickled"):
        dn.shared(lambda: (row for row in np.arange(3)))
