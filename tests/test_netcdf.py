"""NetCDF files, and packed arrays in HDF5 and Zarr, give the values that netCDF4 reads."""

import threading

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.rows import Counting, classes, classifier, trained

import distnet as dn

X, LABELS = classes()
Y = np.ma.masked_greater(X[:, :3] / 7 + 280, 280.8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("netcdf") / "fields.nc"
    with netCDF4.Dataset(path, "w") as file:
        for name, size in {"time": None, "input": 6, "output": 3}.items():
            file.createDimension(name, size)
        for name, values, axis, kind in (("x", X, "input", "i2"), ("y", Y, "output", "i2"), ("f", Y, "output", "f4")):
            variable = file.createVariable(
                name, kind, ("time", axis), zlib=True, chunksizes=(16, values.shape[1]), fill_value=-9999
            )
            variable.setncatts({"scale_factor": 1e-3, "add_offset": values.min()} if kind == "i2" else {})
            variable[:] = values
    return path


def with_h5py(path):
    import h5py

    return h5py.File(path)


def as_zarr(path, version):
    xr.open_dataset(path).chunk(time=16).to_zarr(
        store := path.with_suffix(f".{version}"), mode="w", zarr_format=version, consolidated=False
    )
    return zarr.open_group(store, mode="r")


OPENERS = {
    "netCDF4": netCDF4.Dataset,
    "xarray": xr.open_dataset,
    "xarray undecoded": lambda path: xr.open_dataset(path, mask_and_scale=False),
    "Dask": lambda path: xr.open_dataset(path, chunks={"time": 16}),
    "h5py": with_h5py,
    "Zarr 2": lambda path: as_zarr(path, 2),
    "Zarr 3": lambda path: as_zarr(path, 3),
}


def losses(x, y, **settings):
    cost = dn.Cost(classifier().estimator, dn.MSE())
    return dn.fit(cost, x, y, optimizer=dn.Adam(0.01), batch_size=32, epochs=1, progress=False, **settings)["loss"]


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_packing_fill_values_and_chunks_are_seen(opener, path):
    with netCDF4.Dataset(path) as plain:
        expected = {name: variable[:] for name, variable in plain.variables.items()}
    file, model = opener(path), classifier().estimator
    for name in ("y", "f"):
        assert losses(file["x"], file[name]) == pytest.approx(losses(Counting(expected["x"], 16), expected[name]))
        assert dn.Standardize.from_data(file[name]).buffers["mean"] == pytest.approx(Y.mean(0).data, abs=1e-3)
    np.testing.assert_allclose(dn.predict(model, file["x"]), model.output(X), atol=1e-9)
    np.testing.assert_allclose(model.output(file["x"]), model.output(X), atol=1e-9)
    x, y = dn.shared(lambda: (file["x"], file["y"]))
    assert losses(x, y, shuffle=False) == pytest.approx(losses(X, expected["y"], shuffle=False))


def test_a_whole_file_can_be_shared(path):
    variables = dn.shared(lambda: netCDF4.Dataset(path))
    np.testing.assert_array_equal(variables["y"].mask, Y.mask)
    assert not variables["y"].data.flags.writeable


def test_fill_values_in_inputs_are_refused(path):
    with pytest.raises(ValueError, match="x has masked entries or fill values"):
        dn.predict(dn.Dense(3, 1), netCDF4.Dataset(path)["y"])


def test_unsigned_bytes_and_valid_ranges():
    stored = zarr.create_array({}, data=np.array([[1, -56, -2], [0, 100, -1]], np.int8))
    stored.attrs.update(_Unsigned="true", _FillValue=-1, valid_range=[1, -2], scale_factor=0.5)
    assert dn.shared(lambda: stored).tolist() == [[0.5, 100, 127], [None, 50, None]]


def test_dimensions_in_another_order_are_transposed_or_refused(path):
    x, cost = xr.open_dataset(path)["x"], classifier()
    dn.fit(cost, x, LABELS, optimizer=dn.SGD(), batch_size=64, max_steps=1, progress=False)
    x.T.drop_encoding().to_netcdf(other := path.with_name("transposed.nc"))
    np.testing.assert_allclose(dn.predict(cost.estimator, xr.open_dataset(other)["x"]), cost.estimator.output(X))
    with pytest.raises(ValueError, match="has the dimensions 'input', 'time'"):
        dn.predict(cost.estimator, netCDF4.Dataset(other)["x"])


@pytest.mark.parametrize("opener", [netCDF4.Dataset, xr.open_dataset], ids=["netCDF4", "xarray"])
def test_netcdf_is_read_by_the_thread_that_runs_users_code(opener, path):
    class Wrapper(Counting):
        def read(self, rows):
            return np.asarray(super().read(rows))

    variable = opener(path)["x"]
    wrapper, beside = Wrapper(variable), Counting(LABELS)
    wrapper.dtype = np.float64
    trained(wrapper, LABELS)
    trained(dn.Concatenated(X[:0], variable), beside)
    assert wrapper.threads == beside.threads == {threading.get_ident()}
