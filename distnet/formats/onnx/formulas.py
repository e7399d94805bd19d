"""A number as a function of the row count, found from its values at several counts."""

import functools
import itertools
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

LONGEST_STRIDE = 8
_EXPONENTS = (1, 0, 2, 3, 4, -1, -2)
_TERMS = [*itertools.combinations(_EXPONENTS, 1), *itertools.combinations(_EXPONENTS, 2), (2, 1, 0), (3, 2, 1)]


@dataclass(frozen=True)
class Formula:
    """`sign * sum(factor * m**exponent) ** (1 / power)`, where `m = (rows + offset) // stride`."""

    terms: tuple[tuple[float, int], ...]
    power: int = 1
    sign: int = 1
    stride: int = 1
    offset: int = 0

    def __call__(self, rows: Any) -> Any:
        count = np.asarray((rows + self.offset) // self.stride, float)
        with np.errstate(all="ignore"):
            return self.sign * sum(factor * count**exponent for factor, exponent in self.terms) ** (1 / self.power)


ROWS = Formula(((1.0, 1),))
type Size = int | Formula


def _tidy(factor: float, tolerance: float) -> float:
    """So that `rows - 1` is exactly 0 for one row."""
    simple = float(Fraction(factor).limit_denominator(64))
    return simple if abs(simple - factor) < 100 * tolerance * abs(factor) else factor


@functools.lru_cache(maxsize=1024)
def formula_for(counts: tuple[int, ...], values: tuple[float, ...], dtype: np.dtype) -> Formula | None:
    """The simplest that gives `values` to the precision of their type."""
    rows, wanted, is_float = np.array(counts), np.array(values, float), dtype.kind == "f"
    if not np.isfinite(wanted).all():
        return None
    tolerance = max(4 * float(np.finfo(dtype).eps), 1e-14) if is_float else 1e-14
    scale = np.where(wanted, abs(wanted), abs(wanted).max())
    strides = [(stride, offset) for stride in range(1, LONGEST_STRIDE + 1) for offset in range(stride)]
    powers = (1, -1, 2, -2) if is_float and wanted.all() else (1,)
    for (stride, offset), exponents, power in itertools.product(strides, _TERMS, powers):
        if len(exponents) > len(counts) - 2:  # or anything would fit
            continue
        columns = ((rows + offset) // stride)[:, None] ** np.array(exponents, float) / scale[:, None] ** power
        norms = abs(columns).max(0)
        factors = (np.linalg.lstsq(columns / norms, (wanted / scale) ** power)[0] / norms).tolist()
        sign = -1 if abs(power) == 2 and wanted[0] < 0 else 1
        for each in ([_tidy(factor, tolerance) for factor in factors], factors):
            formula = Formula(tuple(zip(each, exponents, strict=True)), power, sign, stride, offset)
            if (abs(formula(rows) - wanted) <= tolerance * scale).all():
                return formula
    return None
