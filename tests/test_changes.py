"""What a callback changes holds after a resume, or is refused."""

import inspect
import json
import pickle
import types

import numpy as np
import pytest
from support.meddling import CASES, Gain, Scaled, between_calls, new_run, train, with_callback
from support.problems import assert_close, assert_identical

import distnet as dn
from distnet.formats import container


@pytest.mark.parametrize("name", CASES)
def test_a_change_in_a_callback_equals_one_between_calls_and_outlasts_each_resume(name, tmp_path):
    expected = between_calls(name)
    assert abs(train(CASES[name]()[0])["val_loss"] - expected["val_loss"]) > 1e-6, "the change has no effect"
    assert_identical(with_callback(name), expected)
    for steps in (6, 10):
        with_callback(name, checkpoint=tmp_path, max_steps=steps)
    assert_identical(with_callback(name, checkpoint=tmp_path), expected)


def test_a_change_of_type_outlasts_a_resume(tmp_path):
    def run(**settings):
        objects = new_run()
        objects["cost"].estimator.astype(np.float32)
        return train(objects, callbacks=[lambda state: state.model.astype(np.float64) is None], **settings)

    run(checkpoint=tmp_path, max_steps=9)
    assert_identical(found := run(checkpoint=tmp_path), run())
    assert found["0.weight"].dtype == np.float64


def test_a_callback_may_add_regularizers_as_the_constructor_takes_them(tmp_path):
    class Add(dn.Callback):
        def on_start(self, state):
            if not state.resumed:
                run["cost"].regularizers["*.weight"] = dn.L2(0.3)

    for steps in (6, None):
        found = train(run := new_run(), callbacks=[Add()], checkpoint=tmp_path, max_steps=steps)
    assert_identical(found, train(new_run(regularizers={"*.weight": dn.L2(0.3)})))


def test_values_of_every_kind_come_back_from_a_checkpoint(tmp_path):
    def values():
        numbers = {(1, "a"): [None, 2**70, np.float32(0.1), 1j, b"\0"], 3: {frozenset({4})}, "slice": slice(1, None)}
        arrays = np.array(["ab", "c"]), np.array([1j]), np.ma.array([1, 2], mask=[0, 1]), np.broadcast_to(3, (2, 2))
        return types.SimpleNamespace(numbers=numbers, arrays=arrays, function=np.tanh, random=np.random.default_rng(5))

    def attach(_state):
        first.extra, first.alias = values(), first._table[10:20:2]
        first.extra.itself = first.extra

    first, second = Gain(), Gain()
    train(new_run(first), callbacks=[attach], epochs=1, checkpoint=tmp_path)
    train(new_run(second), epochs=1, checkpoint=tmp_path)
    found, expected = second.extra, values()
    assert (found.numbers, found.function, found.itself is found) == (expected.numbers, np.tanh, True)
    assert repr(found.arrays) == repr(expected.arrays)
    assert found.random.random() == expected.random.random()
    second._table[12] = 5
    assert second.alias.tolist() == [1, 5, 1, 1, 1]


def test_a_change_that_cannot_be_carried_is_refused_on_one_rank_too():
    import pandas

    weights = pandas.Series([1.0])
    loss = Scaled(lambda: weights.iloc[0])

    def refused(change, words, run=None):
        with pytest.raises(ValueError, match=words):
            train(run or new_run(loss=loss), callbacks=[change])

    refused(lambda state: weights.update(weights * 2), "cost.loss.factor's variable weights, .* inside a Series")
    refused(lambda state: setattr(loss, "factor", lambda: 2.0), "cost.loss.factor, .*<lambda>, which was made during")
    refused(lambda state: setattr(state, "optimizer", dn.Adam()), "replaced the model or the optimizer")
    refused(lambda state: state.optimizer.state.update(weight={}), "state for 'weight'")
    run = new_run()
    x = run["x"]
    refused(lambda state: x.fill(0), "LocalShard", run | {"x": dn.LocalShard(x, run["y"]), "y": None})


@pytest.mark.parametrize("kind", ["list", "frame"])
def test_a_change_to_data_of_which_fit_reads_a_copy_is_refused(kind):
    import pandas

    run = new_run()
    y = run["y"] = run["y"].tolist() if kind == "list" else pandas.DataFrame(run["y"]).astype({0: np.float32})

    def change(_state):
        y[0] = [0.0, 0.0] if kind == "list" else 0.0

    with pytest.raises(ValueError, match="changed y, but fit reads a copy"):
        train(run, callbacks=[change])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("transform", [None, lambda x, y, random: (x, y)], ids=["plain", "transformed"])
def test_large_data_follows_a_change_however_it_is_read(order, transform):
    x = np.random.default_rng(0).normal(size=(400, 64)).copy(order)
    inside, between = (new_run(x=x, y=x[:, :2].copy("F"), transform=transform) for _ in range(2))
    for _ in range(2):
        expected = train(between, epochs=1)
        x *= -1
    assert_identical(train(inside, epochs=2, callbacks=[lambda state: np.negative(x, x) is None]), expected)


def test_new_data_of_the_same_length_starts_a_new_epoch():
    def rows_seen(x):
        seen = []
        train(run, x=x, shuffle=False, max_steps=1, transform=lambda x, y, _: (seen.append(x) or x, y))
        return seen[-1]

    x = (run := new_run())["x"]
    rows_seen(x)
    np.testing.assert_array_equal(rows_seen(x), x[12:24])
    np.testing.assert_array_equal(rows_seen(x + 1), x[:12] + 1)


def test_data_that_a_callback_reaches_by_stealth_is_locked():
    run = new_run()
    hidden = iter([run["x"]])
    with pytest.raises(ValueError, match="read-only"):
        train(run, callbacks=[lambda state: next(hidden).fill(0)])
    assert run["x"].flags.writeable and run["x"].any()


def test_a_callback_may_copy_the_optimizer_and_look_at_the_data():
    run, seen = new_run(), []

    def look(state):
        seen.append((pickle.loads(pickle.dumps(state.optimizer)).step, dn.predict(state.model, run["x"])))

    assert_close(train(run, callbacks=[look]), train(new_run()), 0)
    assert [step for step, _ in seen] == [4, 8, 12, 16]


def test_a_checkpoint_cannot_name_a_librarys_function(tmp_path):
    inspect.signature(np.tanh)  # NumPy then keeps the signature as an attribute of the function

    def run():
        objects = new_run(loss=(loss := Scaled(lambda: 1.0)))
        return train(objects, callbacks=[lambda state: setattr(loss, "extra", np.tanh)], checkpoint=tmp_path, epochs=1)

    run()
    path = max(tmp_path.glob("*.safetensors"))
    description, tensors = container.read(path)
    name = json.dumps(["named", "numpy", "tanh"])
    assert name in description["run"]
    description["run"] = description["run"].replace(name, json.dumps(["named", "os", "getpid"]))
    container.write(path, description, tensors)
    with pytest.raises(dn.MismatchError, match="there is none"):
        run()
