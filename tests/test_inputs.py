"""Data in any form gives the result of clean data, and bad input is refused before any weight changes."""

import copy
import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import distnet as dn

random = np.random.default_rng(0)
X, LABELS = random.integers(0, 100, (23, 4)).astype(np.float32), random.integers(3, size=23)


def new_cost(loss=None):
    model = dn.Sequential(dn.Dense(4, 5), dn.LayerNorm(5), dn.Dense(5, 3)).initialize(0)
    return dn.Cost(model, loss or dn.CrossEntropy())


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


def field_of_records(array):
    records = np.zeros(len(array), [("flag", "u1"), ("value", array.dtype, array.shape[1:])])
    records["value"] = array
    return records["value"]


def table(array, dtype=None):
    return (pd.DataFrame if array.ndim == 2 else pd.Series)(array, index=np.arange(len(array))[::-1], dtype=dtype)


FORMS = {
    "list": lambda array: array.tolist(),
    "list of arrays": list,
    "tuple of tuples": lambda array: tuple(map(tuple, array.tolist())) if array.ndim == 2 else tuple(array.tolist()),
    **{
        str(kind): lambda array, kind=kind: array.astype(kind)
        for kind in ("uint8", "int64", "float16", "float64", "longdouble", ">f4", ">f8", ">i2", "object")
    },
    "Fortran order": np.asfortranarray,
    "strided rows": lambda array: np.repeat(array, 2, 0)[::2],
    "strided columns": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "field of records": field_of_records,
    "masked array": np.ma.array,
    "pandas": table,
    "nullable pandas": lambda array: table(array.astype(int), "Int64"),
    "categorical pandas": lambda array: table(array.astype(int), "category"),
}


def everything(x, y, weights, loss):
    cost = new_cost(loss)
    options = {"optimizer": dn.Adam(), "batch_size": 5, "epochs": 2, "progress": False, "sample_weight": weights}
    history = dn.fit(cost, x, y, validation_data=(x, y, weights), metrics="accuracy", **options)
    return [
        dict(history),
        dn.Trainer(cost, dn.SGD()).step(x, y, weights),
        dn.evaluate(cost, x, y, sample_weight=weights),
        dn.predict(cost.estimator, x),
        cost.estimator.output(x),
        cost.estimator.gradients(x, np.ones((23, 3))),
        cost.gradients(x, y, sample_weight=weights),
        dn.Standardize.from_data(x).buffers["scale"],
    ]


@pytest.mark.parametrize(
    ("loss", "y"), [(dn.CrossEntropy(), LABELS), (dn.MSE(), X[:, :3].copy())], ids=["labels", "MSE"]
)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_data_gives_the_same_bits_and_is_left_unchanged(form, loss, y):
    data = form(X), form(y), form(LABELS + 1)
    before = copy.deepcopy(data)
    np.testing.assert_equal(everything(*data, loss), everything(X, y, LABELS + 1, loss))
    assert all(map(np.array_equal, data, before, strict=True))


def test_booleans_and_columns_of_mixed_types_are_numbers():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1].astype(np.int8), "c": X[:, 2] > 50, "d": X[:, 3].astype(object)})
    for x, clean in ((frame, frame.to_numpy(np.float32)), (X > 50, (X > 50).astype(np.float32))):
        np.testing.assert_equal(everything(x, LABELS, None, None), everything(clean, LABELS, None, None))


def with_last(array, value):
    array = array.astype(np.result_type(array, value))
    array[-1] = value
    return array


BAD_DATA = {
    "empty": (X[:0], LABELS[:0], "is empty"),
    "empty list": ([], [], "is empty"),
    "lengths": (X, LABELS[:-1], "23 rows, but"),
    "width": (X[:, :3], LABELS, "takes shape (batch, 4), but got shape"),
    "no columns": (X[:, :0], LABELS, "takes shape (batch, 4), but got shape"),
    "one axis": (X[:, 0], LABELS, "takes shape (batch, 4), but got shape"),
    "ragged": ([*X[:-1].tolist(), [1, 2]], LABELS, "differ in length"),
    "no targets": (X, None, "y, are missing"),
    "last label too high": (X, with_last(LABELS, 3), "label 3 is out of range"),
    "last label negative": (X, with_last(LABELS, -1), "label -1 is out of range"),
    "last label fractional": (X, with_last(LABELS, 0.5), "fractional"),
    "text labels": (X, ["cat"] * 23, "holds text, such as 'cat'"),
    "text column": (pd.DataFrame(X).assign(town="Oslo"), LABELS, "column 'town' of"),
    "numbers as text": (X.astype(str), LABELS, "holds text"),
    "dates": (pd.DataFrame(X).assign(day=pd.Timestamp(0)), LABELS, "column 'day' of"),
    "complex": (X * 1j, LABELS, "real numbers, not complex64"),
    "masked": (np.ma.masked_greater(X, 50), LABELS, "masked entries"),
    "sparse": (scipy.sparse.csr_array(X), LABELS, "toarray()"),
    "generator": (iter(X), LABELS, "must be an array"),
    "dict": ({"a": X}, LABELS, "must be an array"),
}


@pytest.mark.parametrize("way", ["fit", "validation_data", "Trainer", "evaluate"])
@pytest.mark.parametrize(("x", "y", "words"), BAD_DATA.values(), ids=BAD_DATA)
def test_bad_data_is_refused_before_any_weight_changes(x, y, words, way):
    cost, optimizer = new_cost(), dn.Adam()
    options = {"optimizer": optimizer, "batch_size": 5, "epochs": 1, "shuffle": False}
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        {
            "fit": lambda: dn.fit(cost, x, y, **options),
            "validation_data": lambda: dn.fit(cost, X, LABELS, validation_data=(x, y), **options),
            "Trainer": lambda: dn.Trainer(cost, optimizer).step(x, y),
            "evaluate": lambda: dn.evaluate(cost, x, y),
        }[way]()
    assert optimizer.step == 0
    np.testing.assert_equal(dict(cost.estimator.parameters), dict(new_cost().estimator.parameters))
    dn.fit(cost, X, LABELS, progress=False, **options)  # nothing is left half done


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"batch_size": size}, "batch_size must be") for size in (0, -4, 2.5, "8", None, True)),
        *(({"epochs": count}, "epochs must be") for count in (-1, 1.5)),
        ({"epochs": None}, "nothing would end this run"),
        ({"max_steps": -1}, "max_steps must be"),
        ({"validate_every": 0}, "validate_every must be"),
        ({"micro_batch_size": 0}, "micro_batch_size must be"),
        ({"seed": -1}, "seed must be"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"optimizer": dn.Adam}, "is the class Adam; call it"),
        ({"optimizer": "adam"}, "optimizer must be a dn.Optimizer"),
        ({"cost": dn.Dense(4, 3)}, "cost must be a dn.Cost"),
        ({"precision": "float16"}, "must be one of None, 'float32', 'bfloat16'"),
        ({"strategy": "ring"}, "strategy must be one of"),
        ({"validation_data": X}, "validation_data must be (x, y)"),
        ({"validation_callback": True}, "validation_callback must be a function"),
        ({"callbacks": [dn.EarlyStopping]}, "a callback must be"),
        ({"callbacks": [dn.EarlyStopping()]}, "pass validation_data"),
        (
            {"callbacks": [dn.SaveBest("best", "val_acuracy", mode="max")], "validation_data": (X, LABELS)},
            "val_accuracy",
        ),
        ({"metrics": ["mae"]}, "computed on validation_data"),
        ({"metrics": ["f1"], "validation_data": (X, LABELS)}, "a metric is one of"),
        ({"metrics": ["mae"], "validation_data": (X, LABELS)}, "cannot compare outputs"),
        ({"sample_weight": with_last(LABELS, -1)}, "sample_weight must be finite and not negative"),
        ({"sample_weight": LABELS[:5]}, "sample_weight has 5"),
        ({"sample_weight": X}, "or the mask of y, has shape (batch, 4)"),
        ({"transform": "flip"}, "transform must be a function"),
        ({"transform": lambda x, y, random: x}, "must return (x, y)"),
        ({"transform": lambda x, y, random: (x[1:], y[1:])}, "as many rows"),
    ],
)
def test_settings_that_make_no_sense_are_refused_before_any_weight_changes(options, words):
    cost = new_cost()
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        dn.fit(**{"cost": cost, "x": X, "y": LABELS, "optimizer": dn.Adam(), "batch_size": 5, "epochs": 1} | options)
    np.testing.assert_equal(dict(cost.estimator.parameters), dict(new_cost().estimator.parameters))


def test_an_id_out_of_range_in_the_last_row_is_refused_before_any_weight_changes():
    model = dn.Sequential(dn.Embedding(100, 2), dn.Flatten(), dn.Dense(8, 3))
    with pytest.raises(ValueError, match="from 0 to 99, but got 100"):
        dn.fit(
            dn.Cost(model, dn.CrossEntropy()),
            with_last(X, 100),
            LABELS,
            optimizer=dn.SGD(),
            batch_size=5,
            epochs=1,
            shuffle=False,
        )
    assert not model.parameters["2.bias"].any()


def test_numpy_numbers_are_good_settings():
    options = {"batch_size": np.int32(5), "epochs": np.int64(2), "seed": np.uint8(1), "shuffle": np.True_}
    history = dn.fit(new_cost(), X, LABELS, optimizer=dn.SGD(np.float32(0.5)), **options)
    assert history == dn.fit(new_cost(), X, LABELS, optimizer=dn.SGD(0.5), batch_size=5, epochs=2, seed=1)
