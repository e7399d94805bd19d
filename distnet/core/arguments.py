"""Checks of users' settings that say what is wrong and what is allowed."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def whole_numbers(name: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """One number for each of `count` axes, from one for all or from that many."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * count
    if len(values) != count:
        raise ValueError(f"{name} must be one whole number or {count} of them, not {value!r}")
    return tuple(whole_number(name, item, least) for item in values)


def real_number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    least: float | None = None,
    below: float | None = None,
    most: float | None = None,
) -> float:
    limits = {"above": above, "at least": least, "below": below, "at most": most}
    wanted = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)
    complaint = f"{name} must be a finite number{' ' if wanted else ''}{wanted}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(complaint)
    number = float(value)
    too_low = (above is not None and number <= above) or (least is not None and number < least)
    too_high = (below is not None and number >= below) or (most is not None and number > most)
    if too_low or too_high or not math.isfinite(number):
        raise ValueError(complaint)
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if value not in tuple(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def instance(name: str, value: Any, kind: type, example: str) -> Any:
    if isinstance(value, type) and issubclass(value, kind):
        raise TypeError(f"{name} is the class {value.__name__}; call it, as in {value.__name__}(...)")
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a dn.{kind.__name__}, such as {example}, not {type(value).__name__}")
    return value


def float_type(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"a model is float32 or float64, not {np.dtype(dtype)}")
    return np.dtype(dtype)
