"""Blocks that a tape repeats, and settings that it reads at each replay."""

import numpy as np
import pytest
from support.threads import threads

from distnet.kernels import activations, randomness, winograd
from distnet.kernels.elementwise import add, apply, assign, multiply, update
from distnet.kernels.product import product
from distnet.kernels.runtime.tape import Tape, host, repeated
from distnet.kernels.runtime.workspace import Workspace
from distnet.kernels.sparse import sparse_product
from distnet.kernels.totals import square, total

with_and_without_host = pytest.mark.parametrize("has_host", [False, True])


def recorded(function):
    tape = Tape(Workspace())
    with tape.recording(run=False):
        result = function()
    return tape, result


@with_and_without_host
@pytest.mark.parametrize("count", [0, 1, 7])
@pytest.mark.parametrize("team", [1, 3])
def test_a_recurrence_reads_backwards_and_writes_forwards(count, has_host, team):
    random, turns = np.random.default_rng(0), []
    x, weight = random.normal(size=(7, 30, 20)), random.normal(size=(20, 20)) / 4
    states, state = np.zeros((7, 30, 20)), np.empty((30, 20))

    def record():
        assign(state, 1.0)
        with repeated(count, [(x[-1], -x.strides[0]), (states[0], states.strides[0])]) as repetition:
            update(add, (states[0],), product(state, weight, activation=activations.tanh), x[-1])
            if has_host:
                host(lambda: turns.append(repetition.turn))
            assign(state, states[0])
        return apply(multiply, state, 2.0)

    with threads(team):
        tape, doubled = recorded(record)
        for _ in range(2):
            x += 1
            tape.replay()
            expected, last = np.zeros_like(states), np.ones_like(state)
            for turn in range(count):
                expected[turn] = last = np.tanh(last @ weight) + x[-1 - turn]
            np.testing.assert_allclose(states, expected, atol=1e-12)
            np.testing.assert_allclose(doubled, 2 * last, atol=1e-12)
    assert turns == list(range(count)) * 2 * has_host


@with_and_without_host
def test_blocks_nest_and_kernels_read_the_turn(has_host):
    x, out, turns = np.arange(60.0).reshape(3, 4, 5), np.zeros((4, 3, 5)), []

    def record():
        with (
            repeated(3, [(x[0], x.strides[0]), (out[0, 0], out.strides[1])]) as outer,
            repeated(4, [(x[0, 0], x.strides[1]), (out[0, 0], out.strides[0])]) as inner,
        ):
            update(lambda x, i, j: x + 100 * i + 1000 * j, (out[0, 0],), x[0, 0], outer.index, inner.index)
            if has_host:
                host(lambda: turns.append((outer.turn, inner.turn)))

    tape, _ = recorded(record)
    for _ in range(2):
        out[...] = 0
        tape.replay()
        i, j, _ = np.indices(x.shape)
        np.testing.assert_array_equal(out.swapaxes(0, 1), x + 100 * i + 1000 * j)
    assert turns == list(np.ndindex(3, 4)) * 2 * has_host


def test_a_block_of_no_turns_leaves_no_trace_in_the_block_around_it():
    out = np.zeros(3)

    def record():
        with repeated(3, [(out[:1], 8)]):
            update(add, (out[:1],), out[:1], 1.0)
            with repeated(0), repeated(2):
                assign(out[:1], -1.0)

    recorded(record)[0].replay()
    assert out.tolist() == [1, 1, 1]


def test_scratch_from_before_a_block_lasts_through_every_turn():
    result = np.zeros(100)

    def record():
        step = apply(add, result, 1.0)
        with repeated(5):
            update(add, (result,), result, step)
            del step
            apply(multiply, result, -9.0)

    recorded(record)[0].replay()
    assert (result == 5).all()


def test_a_replay_after_an_error_starts_from_the_first_turn():
    out, fails = np.zeros(5), [True]

    def fail_once(turn):
        if turn == 2 and fails and fails.pop():
            raise KeyboardInterrupt

    def record():
        with repeated(5, [(out[:1], 8)]) as repetition:
            update(add, (out[:1],), out[:1], 1.0)
            host(lambda: fail_once(repetition.turn))

    tape, _ = recorded(record)
    with pytest.raises(KeyboardInterrupt):
        tape.replay()
    tape.replay()
    assert out.tolist() == [2, 2, 2, 1, 1]


def test_blocks_that_have_no_meaning_are_refused():
    x = np.zeros(4)
    with pytest.raises(RuntimeError, match="run=False"), Tape(Workspace()).recording(), repeated(2):
        pass
    with pytest.raises(ValueError, match="-1 times"), Tape(Workspace()).recording(run=False), repeated(-1):
        pass
    with Tape(Workspace()).recording(run=False), repeated(2, [(x[:2], 8), (x[1:3], -8)]):  # noqa: SIM117
        with pytest.raises(ValueError, match="different strides"):
            assign(x[1:2], 0.0)


_X = np.random.default_rng(0).normal(size=(16, 16))
_IMAGES, _TAPS = _X.reshape(1, 4, 4, 16), np.resize(_X, (3, 3, 16, 16))
_LEAKY = {"activation": activations.leaky_relu}
_SCHEME = winograd.Scheme(2, 3)
SETTINGS = {
    "product": lambda s: product(_X, _X, slope=s, **_LEAKY),
    "sparse": lambda s: sparse_product(_X, _X, np.empty_like(_X), slope=s, **_LEAKY),
    "winograd": lambda s: winograd.convolve(_SCHEME, _IMAGES, _TAPS, (1, 1), np.empty_like(_IMAGES), slope=s, **_LEAKY),
    "total": lambda s: total(square, _X, np.zeros(1), s),
    "random": lambda s: randomness.apply_random(lambda x, u, s: x + u * s, _X, s, np.arange(3), 0, 16),
    "formula": lambda s: apply(multiply, _X, s),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_in_an_array_is_read_at_each_replay(name):
    setting = np.array(0.125)
    tape, result = recorded(lambda: SETTINGS[name](setting))
    setting[()] = 0.75
    tape.replay()
    np.testing.assert_array_equal(result, SETTINGS[name](0.75))
    assert not np.array_equal(result, SETTINGS[name](0.125))
