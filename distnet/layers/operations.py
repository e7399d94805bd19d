"""Indexing, arithmetic and reductions on the values of a `Graph`, as layers that a file can name."""

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..core.arguments import choice, flag, whole_number
from ..core.arrays import Batch, members
from ..core.function import Node, ParametricFunction
from ..core.layer import Layer
from ..core.tracing import in_model_type, running
from ..tensor.array import Array
from .merging import stretchable

_UFUNCS: dict[str, Any] = {
    ufunc.__name__: ufunc
    for ufunc in (
        *(np.add, np.subtract, np.multiply, np.divide, np.power, np.maximum, np.minimum, np.hypot, np.arctan2),
        *(np.negative, np.absolute, np.square, np.sqrt, np.exp, np.expm1, np.log, np.log1p, np.log10),
        *(np.sin, np.cos, np.tan, np.arctan, np.sinh, np.cosh, np.tanh, np.arcsinh),
    )
}
LARGEST_CONSTANT = 4096
_ADVICE = "write it in the compute of a layer of your own"


class Operation(Layer):
    is_base = True

    def ends_in(self, _normalization: str) -> None:
        """A part of some probabilities, or their mean, may be probabilities too."""


def _constant(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind not in "fiub" or not np.isfinite(array).all():
        raise TypeError(f"a graph's value combines with another, or with finite real numbers, not with {value!r}")
    if array.size > LARGEST_CONSTANT:
        raise ValueError(f"a constant in a graph has at most {LARGEST_CONSTANT} values; make it a dn.Input()")
    return array.astype(float).tolist()


class Elementwise(Operation):
    """The NumPy function `name` of `operands`: constants, and None in the place of each input."""

    def __init__(self, name: str, operands: Any) -> None:
        self.name = choice("a function of a graph's values", name, _UFUNCS)
        self.operands = [None if each is None else _constant(each) for each in operands]
        if len(operands) != _UFUNCS[name].nin or None not in self.operands:
            raise ValueError(f"{name} takes {_UFUNCS[name].nin} operands, and one at least is an input")

    def prepare(self, x: Batch) -> Batch:
        if len(members(x)) != (count := self.operands.count(None)):
            raise running().shape_error(f"{count} of the graph's arrays; pick one of several as in value[0]", x)
        for shape in (np.shape(each) for each in self.operands if isinstance(each, list)):
            pairs = zip(reversed(shape), reversed(x.shape), strict=False)
            if len(shape) >= x.ndim or any(own != given and 1 not in (own, given) for own, given in pairs):
                raise running().shape_error(f"samples that broadcast with its constant's shape {shape}", x)
        return stretchable(x) if count > 1 else x

    def compute(self, x: Any) -> Any:
        # Data keeps its digits until the result is known, as the difference of two timestamps needs.
        inputs = [each if each.dtype.kind == "f" else each.astype(np.float64) for each in members(x)]
        trace, dtype = running(), inputs[0].dtype
        constants = (Array(trace.constant(each, dtype)) if isinstance(each, list) else each for each in self.operands)
        operands = [inputs.pop(0) if each is None else each for each in constants]
        return in_model_type(_UFUNCS[self.name](*operands))


class Reduce(Operation):
    """The "sum", "mean", "max" or "min" over `axes`, which leave out the batch axis."""

    def __init__(self, name: str, axes: Any, keepdims: bool = False) -> None:
        self.name = choice("name", name, ("sum", "mean", "max", "min"))
        listed = axes if isinstance(axes, tuple | list) else (axes,)
        if None in listed or 0 in listed:
            raise ValueError(f"the {name} of a graph's value keeps the batch axis; name others, as in axis=-1")
        self.axes = tuple(whole_number("axis", axis, least=-32) for axis in listed)
        self.keepdims = flag("keepdims", keepdims)

    def compute(self, x: Any) -> Any:
        if any(abs(axis) >= x.ndim for axis in self.axes):
            raise running().shape_error(f"arrays with the axes {self.axes}, after the batch axis", x)
        return getattr(x, self.name)(self.axes, keepdims=self.keepdims)


def _encoded(item: Any) -> Any:
    """One axis's index as JSON."""
    if item is None or item is ...:
        return None if item is None else "..."
    if isinstance(item, slice):
        return {"slice": [None if each is None else _place(each) for each in (item.start, item.stop, item.step)]}
    return [*map(_place, item)] if np.iterable(item) and not isinstance(item, str) else _place(item)


def _place(item: Any) -> int:
    if isinstance(item, bool) or not isinstance(item, numbers.Integral):
        raise TypeError(f"a graph's value takes whole numbers, a list of them, slices, ... and None, not {item!r}")
    return int(item)


def _decoded(item: Any) -> Any:
    return slice(*item["slice"]) if isinstance(item, dict) else ... if isinstance(item, str) and item == "..." else item


class Index(Operation):
    """x[index], where the batch axis stays whole. A single number picks one of a layer's several outputs."""

    def __init__(self, index: Any) -> None:
        self.index = [_encoded(_decoded(item)) for item in index]
        picks = [item for item in self.index if isinstance(item, int | list)]
        if not self._picks_output and self.index[:1] not in (["..."], [_encoded(slice(None))]):
            raise IndexError("the first axis of a graph's value is the batch, and stays whole, as in value[:, :2]")
        if len(picks) > 1 and any(isinstance(item, list) for item in picks):
            raise IndexError(
                "a list of places goes with slices alone; index in two steps, as in value[:, 0][:, [1, 3]]"
            )

    @property
    def _picks_output(self) -> bool:
        return len(self.index) == 1 and isinstance(self.index[0], int)

    def prepare(self, x: Batch) -> Batch:
        if self._picks_output and not (isinstance(x, tuple) and -len(x) <= self.index[0] < len(x)):
            raise running().shape_error("enough arrays to pick from; an array is indexed as in value[:, 0]", x)
        named = sum(item is not None and item != "..." for item in self.index) + (self.index[0] == "...")
        if not self._picks_output and (isinstance(x, tuple) or named > x.ndim):
            raise running().shape_error(f"one array of {named} axes or more", x)
        return x

    def compute(self, x: Any) -> Any:
        try:
            return x[self.index[0] if self._picks_output else tuple(map(_decoded, self.index))]
        except IndexError as error:
            raise running().shape_error(f"arrays that hold its index ({error})", x) from None


def _operator(ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        return _elementwise(ufunc, operands[::-1] if is_reflected else operands)

    return apply


def _elementwise(ufunc: np.ufunc, operands: tuple[Any, ...]) -> Any:
    layer = Elementwise(ufunc.__name__, [None if isinstance(each, Node) else _constant(each) for each in operands])
    return layer(*(each for each in operands if isinstance(each, Node)))


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(value: Value, axis: Any = None, *, keepdims: bool = False) -> Any:
        return Reduce(name, axis, keepdims)(value)

    return reduce


class Value(Node):
    """A value in a `Graph` that is being built. Indexing it, or arithmetic on it, adds a step."""

    def through(self, function: ParametricFunction, inputs: tuple[Node, ...]) -> Value:
        return Value(function, inputs)

    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __neg__, __abs__ = _operator(np.negative), _operator(np.absolute)
    sum, mean, max, min = map(_reduction, ("sum", "mean", "max", "min"))

    def __getitem__(self, index: Any) -> Any:
        return Index(index if isinstance(index, tuple) else (index,))(self)

    def __iter__(self) -> NoReturn:
        raise TypeError("a graph's value has no length yet; pick a layer's outputs as in value[0] and value[1]")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **settings: Any) -> Any:
        if method != "__call__" or settings or ufunc not in _UFUNCS.values():
            raise TypeError(f"a graph's values take plain calls of {', '.join(_UFUNCS)}; for any other, {_ADVICE}")
        return _elementwise(ufunc, operands)

    def __array_function__(self, function: Any, _types: Any, arguments: Any, settings: Any) -> Any:
        if function in (np.sum, np.mean, np.max, np.min):
            return _reduction(function.__name__)(*arguments, **settings)
        raise TypeError(f"np.{function.__name__} does not take a graph's values; use a layer, or {_ADVICE}")
