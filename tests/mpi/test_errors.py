"""An error in work that the others wait for is that error on every rank."""

import errno
import threading

import numpy as np
import pytest
from support.problems import fit, perceptron

import distnet as dn


class Diverged(ArithmeticError):
    """Pickle cannot restore it, since its constructor does not take its message."""

    def __init__(self, step, loss):
        super().__init__(f"the loss is {loss} at step {step}")
        self.step, self.lock = step, threading.Lock()


def local_error():
    class Local(LookupError):
        pass

    return Local("only here")


ERRORS = {
    "MismatchError": lambda: dn.MismatchError("another run"),
    "KeyError": lambda: KeyError("name"),
    "OSError": lambda: OSError(errno.ENOSPC, "No space left on device", "run/file"),
    "UnicodeDecodeError": lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
    "LinAlgError": lambda: np.linalg.LinAlgError("singular"),
    "group": lambda: ExceptionGroup("several", [ValueError(1)]),
    "own constructor": lambda: Diverged(3, 1e9),
    "local class": local_error,
}


def throw(error):
    raise error


@pytest.mark.parametrize("place", ["first rank", "last rank", "nested"])
@pytest.mark.parametrize("name", ERRORS)
def test_every_rank_gets_the_class_the_message_and_the_attributes(name, place):
    world, error = dn.world(), ERRORS[name]()
    failing = world.size - 1 if place == "last rank" else 0
    work = {
        "first rank": lambda: world.on_first_rank(lambda: throw(error)),
        "last rank": lambda: world.together(lambda: world.rank == failing and throw(error)),
        "nested": lambda: world.together(lambda: world.on_first_rank(lambda: throw(error))),
    }
    with pytest.raises(type(error)) as caught, world.operation("test"):
        work[place]()
    assert (type(caught.value), str(caught.value)) == (type(error), str(error))
    for attribute in ("errno", "filename", "step"):
        assert getattr(caught.value, attribute, None) == getattr(error, attribute, None)
    if world.rank != failing:
        assert f"rank {failing} on " in caught.value.__notes__[-1] and "in throw" in caught.value.__notes__[-1]


def test_ranks_that_fail_in_different_ways_raise_the_first_ones_error():
    world = dn.world()
    with pytest.raises(KeyError), world.operation("test"):
        world.together(lambda: throw(OSError() if world.rank else KeyError()))


@pytest.mark.parametrize(("base", "elsewhere"), [(TimeoutError, TimeoutError), (Exception, dn.RankError)])
def test_a_class_that_other_ranks_lack_gives_way_to_its_base(base, elsewhere):
    world = dn.world()
    with pytest.raises(elsewhere if world.rank else base, match="the cause"), world.operation("test"):
        world.on_first_rank(lambda: throw(type("Unknown", (base,), {})("the cause")))


def test_a_checkpoint_of_another_run_is_a_mismatch_on_every_rank(shared_folder):
    fit(perceptron(), checkpoint=shared_folder, epochs=1)
    with pytest.raises(dn.MismatchError) as caught:
        fit(perceptron(), checkpoint=shared_folder, batch_size=5)
    assert (type(caught.value), str(caught.value)) == (dn.MismatchError, dn.world().broadcast(str(caught.value)))
