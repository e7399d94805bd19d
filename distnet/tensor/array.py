"""The stand-in for a NumPy array. It hands NumPy's functions to the tables in `functions/`."""

import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .advice import OWN_GRADIENT, advice_for_scipy
from .errors import refusal
from .graph import Node
from .trace import Trace, current, running_trace

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # by NumPy's function, or by a name for what is only a method
UFUNCS: dict[str, Callable[..., Any]] = {}  # by name, or as "add.reduce"

_Untyped: Any = object  # a type checker cannot see the operators, or that NumPy takes a stand-in


def implements[Function: Callable[..., Any]](*functions: Any) -> Callable[[Function], Function]:
    def register(implementation: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def not_covered(name: str) -> NoReturn:
    raise refusal(f"distnet cannot trace {name}; write it with other NumPy functions, {OWN_GRADIENT}")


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
        raise refusal(
            "a traced value cannot be written into an ordinary array; "
            "make that array with np.zeros_like(x, shape=...), or write a = a + b in place of a += b"
        )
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
        return UFUNCS[name](*other, self) if is_reflected else UFUNCS[name](self, *other)

    return operate


def _in_place(name: str) -> Callable[..., Any]:
    def operate(self: Any, other: Any) -> Any:
        result = UFUNCS[name](self, other)
        return result if self.is_scalar else _written(self, result)

    return operate


def _method(name: str) -> Callable[..., Any]:
    def call(self: Any, *arguments: Any, **settings: Any) -> Any:
        key = f"ndarray.{name}" if f"ndarray.{name}" in FUNCTIONS else vars(np).get(name, name)
        if isinstance(key, np.ufunc):
            return key(self, *arguments, **settings)
        return _dispatch(FUNCTIONS, key, f"ndarray.{name}", (self, *arguments), settings)

    return call


class StandIn(_Untyped):
    """NumPy's protocols, operators and methods, for real and for complex values."""

    __slots__ = ()
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]
    shape: Any
    dtype: Any

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **settings: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if method == "__call__" and settings.keys() - {"out"}:
            return _dispatch(FUNCTIONS, "ufunc with settings", name, (ufunc, arguments, settings.get("out")), settings)
        return _dispatch(UFUNCS, name, name, arguments, settings)

    def __array_function__(self, function: Any, _types: Any, arguments: Any, settings: dict[str, Any]) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        settings = {key: value for key, value in settings.items() if key != "device" or value not in (None, "cpu")}
        return _dispatch(FUNCTIONS, function, name, arguments, settings)

    def __getitem__(self, index: Any) -> Any:
        return FUNCTIONS[operator.getitem](self, index)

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

    def __copy__(self) -> Any:
        return np.copy(self)

    def __deepcopy__(self, _memo: Any) -> Any:
        return np.copy(self)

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

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        reason = (
            "a traced value cannot become an ordinary array, as np.array, np.asarray, np.ma, other libraries and "
            "writing into np.zeros(...) or indexing such an array need. Use it as it is, join several with np.stack, "
            f"make arrays with np.zeros_like(x, shape=...) or np.asarray(a, like=x), {OWN_GRADIENT}"
        )
        return np.array(self.concrete(advice_for_scipy() or reason), dtype)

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
        if current.trace and current.trace.is_eager:
            return show(self.concrete(""))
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


class View(NamedTuple):
    """How an array follows from the one whose memory it would share in NumPy."""

    base: Array
    read: Callable[[Node], Node]
    write: Callable[[Node, Node], Node]  # (the base, the view's new value) -> the base's new value
    layout: Callable[[np.ndarray], np.ndarray]  # the same view of a real array


class Array(StandIn):
    """Real numbers. Nodes never change, so writing in place gives the array, and all its views, a new node."""

    __slots__ = ("_changes", "_node", "_seen_changes", "_trace", "read_only", "viewed")

    def __init__(
        self, node: Node, viewed: View | None = None, read_only: str | None = None, scans: int | None = None
    ) -> None:
        """`scans` is the number of scans within which the array counts as made, if not those now running."""
        self._node, self.viewed = node, viewed
        self._trace: Trace = running_trace("a traced array")
        self.read_only: str | None = read_only or (viewed.base.read_only if viewed else None)  # the reason
        scans = len(self._trace.scan_states) if scans is None else scans
        # Shared by all views of an array: how often it has changed, and within how many scans it was made.
        self._changes: list[int] = viewed.base._changes if viewed else [0, scans]
        self._seen_changes = self._changes[0]

    is_scalar = property(lambda self: not self._node.shape and not self.viewed)
    shape = property(lambda self: self._node.shape)
    dtype = property(lambda self: self._node.dtype)

    @property
    def node(self) -> Node:
        if self._trace is not current.trace:
            raise refusal(
                "this traced value was kept from an earlier call; keep state in the layer's buffers, "
                "and return what is needed outside"
            )
        if self.viewed and self._seen_changes != self._changes[0]:
            self._node, self._seen_changes = self.viewed.read(self.viewed.base.node), self._changes[0]
        return self._node

    def assign(self, node: Node) -> None:
        """Change in place to a value of the same shape and type."""
        if self.read_only:
            raise refusal(self.read_only)
        if len(self._trace.scan_states) > self._changes[1]:
            raise refusal("the step of dn.scan cannot change an array from outside in place; make it part of the state")
        array = self
        while array.viewed:
            node, array = array.viewed.write(array.viewed.base.node, node), array.viewed.base
        array._node = node
        self._changes[0] += 1

    def layout(self) -> np.ndarray:
        """A real array with the strides that this one would have. It has no memory, so it must not be read."""
        views, array = [], self
        while array.viewed:
            views.append(array.viewed.layout)
            array = array.viewed.base
        strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        real = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), array.shape, strides)
        for view in reversed(views):
            real = view(real)
        return real

    def concrete(self, reason: str) -> np.ndarray:
        if self._trace.is_eager:
            return self._trace.value(self.node)
        error = refusal(reason)
        self._trace.refused = error
        raise error
