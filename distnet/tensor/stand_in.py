"""The stand-in for a NumPy array. It hands NumPy's functions to the tables in `functions/`."""

import math
import operator
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from .advice import OWN_GRADIENT, advice_for_scipy
from .errors import is_users, refusal
from .trace import current

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # by NumPy's function, or by a name for what is only a method
UFUNCS: dict[str, Callable[..., Any]] = {}  # by name, or as "add.reduce"

_Untyped: Any = object  # a type checker cannot see the operators, or that NumPy takes a stand-in
KEPT = (
    "this traced value was kept from an earlier call; keep state in the layer's buffers, "
    "and return what is needed outside"
)
_UNWRITABLE = (
    "a traced value cannot be written into an ordinary array; make that array here, with "
    "np.zeros_like(x, shape=...), or write a = a + b in place of a += b. State belongs in the layer's buffers"
)


def implements[Function: Callable[..., Any]](*functions: Any) -> Callable[[Function], Function]:
    def register(implementation: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def implement(table: dict[Any, Callable[..., Any]]) -> None:
    FUNCTIONS.update(table)


def _uncovered(name: str) -> str:
    return f"distnet cannot trace {name}; write it with other NumPy functions, {OWN_GRADIENT}"


def not_covered(name: str) -> NoReturn:
    raise refusal(_uncovered(name))


def plain(value: Any, reason: str = KEPT) -> Any:
    """With ordinary arrays for all stand-ins."""
    if type(value) in (list, tuple):
        return type(value)(plain(item, reason) for item in value)
    if type(value) is dict:
        return {name: plain(item, reason) for name, item in value.items()}
    return value.concrete(reason) if isinstance(value, StandIn) else value


def _runs_in_numpy(is_covered: bool) -> bool:
    """For arrays that an eager trace left behind, and for functions outside the tables, where values may be known."""
    trace = current.trace
    return trace is None or (not is_covered and (trace.is_eager or trace.adapts_names))


def _in_numpy(function: Any, reason: str, arguments: Any, settings: Any) -> Any:
    return function(*plain(tuple(arguments), reason), **plain(settings, reason))


def _dispatch(table: dict[Any, Callable[..., Any]], key: Any, name: str, arguments: Any, settings: Any) -> Any:
    if key not in table:
        not_covered(name)
    out = settings.pop("out", None) if settings else None
    try:
        result = table[key](*arguments, **settings)
    except TypeError as error:
        if misfit := re.match(r"\S+\(\) (got an unexpected keyword .*|takes .* positional .*)", str(error)):
            not_covered(f"{name} with these arguments (it {misfit[1]})")
        raise
    return result if out is None else _written(out, result)


def writable(array: Any) -> Any:
    if not isinstance(array, StandIn):
        raise refusal(_UNWRITABLE, is_unreached=True)
    return array


def _written(out: Any, result: Any) -> Any:
    if isinstance(out, tuple):
        return _written(out[0], result) if len(out) == 1 else tuple(map(_written, out, result, strict=True))
    if np.broadcast_shapes(writable(out).shape, np.shape(result)) != out.shape:
        raise ValueError(f"an output of shape {out.shape} cannot hold a result of shape {np.shape(result)}")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"a result of type {result.dtype} cannot be written into an array of type {out.dtype}")
    out[...] = result
    return out


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def operate(self: Any, *other: Any) -> Any:
        function = UFUNCS[name] if current.trace else getattr(np, name)
        return function(*other, self) if is_reflected else function(self, *other)

    return operate


def _in_place(name: str) -> Callable[..., Any]:
    def operate(self: Any, other: Any) -> Any:
        result = UFUNCS[name](self, other)
        return result if self.is_scalar else _written(self, result)

    return operate


def _method(name: str) -> Callable[..., Any]:
    def call(self: Any, *arguments: Any, **settings: Any) -> Any:
        if not current.trace:
            return getattr(plain(self), name)(*arguments, **settings)
        key = f"ndarray.{name}" if f"ndarray.{name}" in FUNCTIONS else vars(np).get(name, name)
        if isinstance(key, np.ufunc):
            return key(self, *arguments, **settings)
        return _dispatch(FUNCTIONS, key, f"ndarray.{name}", (self, *arguments), settings)

    return call


class StandIn(_Untyped):
    """NumPy's protocols, operators and methods, for real and for complex values."""

    __slots__ = ()
    __array_priority__ = 100
    __pandas_priority__ = 10_000
    __hash__ = None  # type: ignore[assignment]
    shape: Any
    dtype: Any

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **settings: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if _runs_in_numpy(name in UFUNCS):
            return _in_numpy(getattr(ufunc, method), _uncovered(name), arguments, settings)
        if any(isinstance(out, np.ndarray) for out in settings.get("out", ())) and _runs_in_numpy(is_covered=False):
            return _in_numpy(getattr(ufunc, method), _UNWRITABLE, arguments, settings)
        if method == "__call__" and settings.keys() - {"out"}:
            return _dispatch(FUNCTIONS, "ufunc with settings", name, (ufunc, arguments, settings.get("out")), settings)
        return _dispatch(UFUNCS, name, name, arguments, settings)

    def __array_function__(self, function: Any, _types: Any, arguments: Any, settings: dict[str, Any]) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        if _runs_in_numpy(function in FUNCTIONS):
            return _in_numpy(function, _uncovered(name), arguments, settings)
        settings = {key: value for key, value in settings.items() if key != "device" or value not in (None, "cpu")}
        return _dispatch(FUNCTIONS, function, name, arguments, settings)

    def __getitem__(self, index: Any) -> Any:
        return FUNCTIONS[operator.getitem](self, index) if current.trace else plain(self)[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        FUNCTIONS[operator.setitem](self, index, value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        return _method(name).__get__(self) if callable(getattr(np.ndarray, name)) else not_covered(f"ndarray.{name}")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Users' `isinstance` must answer as it would for a real array."""
        if not is_users(sys._getframe(1).f_code.co_filename):
            return type(self)
        return self.dtype.type if self.is_scalar else np.ndarray

    def __copy__(self) -> Any:
        return np.copy(self) if current.trace else self

    def __deepcopy__(self, _memo: Any) -> Any:
        return self.__copy__()

    def __reduce__(self) -> Any:
        """One that a layer kept from its last call has no values, and must not stop the layer from being pickled."""
        return type(None), ()

    def __round__(self, digits: int = 0) -> Any:
        return np.round(self, digits)

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    T = property(np.transpose)
    mT = property(np.matrix_transpose)
    real = property(np.real)
    imag = property(np.imag)
    is_scalar = property(lambda self: not self.shape)  # NumPy gives scalars there, which never change in place

    def concrete(self, _reason: str) -> np.ndarray:
        """The values, where the trace is eager. Otherwise a refusal."""
        raise NotImplementedError

    def shown_values(self) -> np.ndarray | None:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        reason = (
            "a traced value cannot become an ordinary array, as np.array, np.asarray, np.ma, other libraries and "
            "writing into np.zeros(...) or indexing such an array need. Use it as it is, join several with np.stack, "
            f"make arrays with np.zeros_like(x, shape=...) or np.asarray(a, like=x), {OWN_GRADIENT}"
        )
        values = np.array(self.concrete(advice_for_scipy() or reason), dtype)
        values.flags.writeable = bool(copy)  # a change would not reach this array
        return values

    def __bool__(self) -> bool:
        reason = f"Python cannot branch on a traced value; choose with np.where(condition, a, b), {OWN_GRADIENT}"
        return bool(self.concrete(reason))

    def _as_python(self) -> np.ndarray:
        return self.concrete(
            "a traced value has no Python number yet; keep it an array, with NumPy's functions in place of math's "
            f"and np.where in place of a branch, {OWN_GRADIENT}"
        )

    def __float__(self) -> float:
        return float(self._as_python())

    def __int__(self) -> int:
        return int(self._as_python())

    def __complex__(self) -> complex:
        return complex(self._as_python())

    def __index__(self) -> int:
        return operator.index(self._as_python())

    def item(self, *index: Any) -> Any:
        return self._as_python().item(*index)

    def tolist(self) -> Any:
        return self._as_python().tolist()

    def _shown(self, show: Callable[[Any], str]) -> str:
        if (values := self.shown_values()) is not None:
            return show(values[()])
        return f"<traced {self.dtype} array of shape {self.shape}; DISTNET_EAGER=1 shows its values>"

    def __repr__(self) -> str:
        return self._shown(repr)

    def __str__(self) -> str:
        return self._shown(str)

    def __format__(self, form: str) -> str:
        return self._shown(lambda values: format(values, form))


_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"}
_BINARY |= {"mod": "remainder", "pow": "power", "matmul": "matmul", "lshift": "left_shift", "rshift": "right_shift"}
_BINARY |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "divmod": "divmod"}
_OTHERS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"}
_OTHERS |= {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
for _short, _name in (_BINARY | _OTHERS).items():
    setattr(StandIn, f"__{_short}__", _operator(_name))
for _short, _name in _BINARY.items():
    setattr(StandIn, f"__r{_short}__", _operator(_name, is_reflected=True))
    setattr(StandIn, f"__i{_short}__", _in_place(_name))
