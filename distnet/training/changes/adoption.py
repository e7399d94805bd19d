"""Give a model's plain attributes, and what its code reads, rank 0's values, so that all ranks compute alike."""

import sys
import zlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ...distributed.communicator import Communicator
from .parts import ATTRIBUTE, MEMBER, SLOT, set_part
from .reach import Place, Reach, in_words, owner_of


def _is_number(value: Any, whole_numbers_count: bool) -> bool:
    if type(value) is tuple:
        return bool(value) and all(_is_number(item, whole_numbers_count) for item in value)
    return isinstance(value, float | complex | np.inexact) or (
        whole_numbers_count and isinstance(value, int | np.integer)
    )


def _candidates(model: Any, left_alone: Sequence[np.ndarray]) -> dict[str, tuple[Place, Any]]:
    """By path. A whole number in a variable is more likely the script's, such as a rank, than the model's."""
    reach, found = Reach({"model": model}), {}
    for place, value in reach.places():
        is_attribute = place.kind in (ATTRIBUTE, SLOT) and not isinstance(place.holder, ModuleType)
        if _is_number(value, is_attribute or place.kind == MEMBER) and not str(place.key).startswith("_serial"):
            step = [] if place.kind == MEMBER else [(place.kind, place.key)]
            found[in_words(reach.path_to(place.holder) + step)] = place, value
    owners = {id(owner_of(array)) for array in left_alone}
    for array in reach.arrays:
        if isinstance(owner := owner_of(array), np.ndarray) and id(owner) not in owners:
            found[in_words(reach.path_to(array))] = reach.place_of(array), array
    return found


def _mark(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return (value.shape, value.dtype.str), zlib.crc32(value.tobytes())
    return np.shape(value) if not isinstance(value, tuple) else len(value), repr(value)


def adopt_first_ranks_values(model: Any, communicator: Communicator, left_alone: Sequence[np.ndarray]) -> None:
    """On every rank. Rank 0 says what was replaced. What shares memory with `left_alone` stays."""
    own = communicator.together(lambda: _candidates(model, left_alone))
    marks = communicator.all_gather({path: _mark(value) for path, (_, value) in own.items()})
    rank_numbers, paths = [str(rank) for rank in range(communicator.size)], []
    for path in marks[0]:
        if all(path in each for each in marks) and "._untrained" not in path:
            forms, contents = zip(*(each[path] for each in marks), strict=True)
            if len(set(forms)) == 1 < len(set(contents)) and list(contents) != rank_numbers:
                paths.append(path)
    values = communicator.share([own[path][1] for path in paths])
    for path, value in zip(paths, values, strict=True) if communicator.rank else ():
        place, old = own[path]
        if isinstance(old, np.ndarray) and old.flags.writeable:
            old[...] = value
        elif place.kind != MEMBER or not isinstance(old, np.ndarray):
            set_part(*place, value)
    if paths and communicator.rank == 0:
        print(f"distnet: the ranks differed in {', '.join(paths[:6])}; all now have rank 0's", file=sys.stderr)
