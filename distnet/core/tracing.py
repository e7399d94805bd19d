"""Trace code that calls parametric functions: their parameters, their buffers, and where in the model it is."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..compile import place
from ..compile.rows import Share, partitioned
from ..tensor import functions as _functions  # noqa: F401  (fills the tables of NumPy's functions)
from ..tensor import primitives as p
from ..tensor.adapting import adapted
from ..tensor.array import Array
from ..tensor.errors import refusal
from ..tensor.evaluator import evaluate
from ..tensor.graph import BOOL, FLOAT32, FLOAT64, INT, Node, ordered
from ..tensor.operands import as_array, node_of
from ..tensor.randomness_guard import entering
from ..tensor.stand_in import StandIn
from ..tensor.trace import Trace, current, suspended
from ..tensor.transforms import traced_gradients
from .arrays import Batch, loaded_type, shape_of
from .attributes import traced_attributes
from .context import TracedContext
from .conversion import same_view
from .errors import ShapeError
from .parametrized import Parametrized
from .tree import walk

type Options = dict[str, Any] | None  # further arguments of a `compute`, by name


class Mode(NamedTuple):
    training: bool = False
    updates_buffers: bool = False
    stream: tuple[int, ...] = ()  # with the count of `draws`, it tells one use of random numbers from another
    draws: int = 0


class Rows(NamedTuple):
    """A data set's global batch. `arrays` hold some of its rows, or all of them for an eager trace."""

    count: int  # type: ignore[assignment]
    arrays: Sequence[np.ndarray]
    for_each_row: int = 1  # entries of the first axis


def is_eager() -> bool:
    return os.environ.get("DISTNET_EAGER", "0") not in ("", "0")


@functools.cache
def _adds_code(kind: type) -> bool:
    """Whether a class has more of the user's than a constructor."""
    own = (each for each in kind.__mro__ if not each.__module__.startswith(("distnet.", "builtins")))
    return any(name == "__call__" or not name.startswith("__") for each in own for name in vars(each))


@functools.cache
def _takes_several(compute: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(compute).parameters.values())[1:]
    return (
        sum(x.kind == x.VAR_POSITIONAL or (x.default is x.empty and x.kind < x.VAR_POSITIONAL) for x in parameters) > 1
    )


def _as_method(function: Any) -> Any:
    return function if isinstance(function, functools.partial) else function.__call__


def _anew(value: Any) -> Any:
    """Stand-ins that share nothing with those given, so that no layer changes its caller's arrays."""
    if isinstance(value, tuple) or (isinstance(value, list) and any(isinstance(x, StandIn) for x in value)):
        return tuple(item if item is None or type(item) in (bool, int, str) else _anew(item) for item in value)
    if isinstance(value, StandIn) and not isinstance(value, Array):
        return value.copy()
    return Array(as_array(value).node)


class ModelTrace(Trace):
    anew = staticmethod(_anew)

    def __init__(self, model: Parametrized, rows: Sequence[Rows], mode: Mode, notes: dict[Any, Any], **settings: Any):
        super().__init__(model.dtype, **settings)
        self.mode, self.draws, self.rows, self._data = mode, mode.draws, tuple(each.count for each in rows), rows
        self.notes = notes  # what has been found out by running code, kept between traces
        self.context = TracedContext(self, mode.training)
        self.functions = [function for _, function in walk(model)]
        self.parameters = {id(x): x for function in self.functions for x in function.own_parameters.values()}
        self.buffers = {id(x): x for function in self.functions for x in function.own_buffers.values()}
        self.state: dict[Any, np.ndarray] = {}  # the arrays that the program reads where they lie, by label
        self.updated: list[np.ndarray] = []
        self.differentiated: list[np.ndarray] = []
        self.on_output: Callable[[Any, Batch], None] | None = None
        self._first_nodes: dict[int, Node] = {}
        self._stack: list[tuple[Any, str | None]] = []

    def data(self) -> list[list[Array]]:
        """Stand-ins for each data set's arrays."""

        def loaded(label: Any, rows: Rows, array: np.ndarray) -> Array:
            dtype, kind = loaded_type(array.dtype), array.dtype.kind
            leaf = p.leaf(label, (rows.count * rows.for_each_row, *array.shape[1:]), dtype)
            return Array(
                p.cast(leaf, BOOL if kind == "b" else np.promote_types(dtype, self.dtype) if kind == "f" else INT)
            )

        return [
            [loaded((place.DATA, data_set, number), rows, array) for number, array in enumerate(rows.arrays)]
            for data_set, rows in enumerate(self._data)
        ]

    def stand_in(self, array: np.ndarray) -> Array:
        key = id(array)
        if key not in self.stand_ins:
            is_plain = array.dtype in (FLOAT32, FLOAT64, INT, BOOL) and array.flags.aligned
            if is_plain and (key in self.parameters or key in self.buffers):
                self.state[place.STATE, key] = array
                self.inputs.setdefault((place.STATE, key), array.copy() if self.is_eager else array)
                node = p.leaf((place.STATE, key), array.shape, array.dtype)
            else:  # of a model that is only consulted, or in a type that kernels do not read
                node = self.constant(array, {"f": FLOAT64, "b": BOOL}.get(array.dtype.kind, INT))
                self.copied_state[node] = key
            is_widened = node.dtype == FLOAT32 or (node.is_float and key not in self.buffers)
            reason = "a parameter cannot be changed in place here; work on a .copy(), or keep state in buffers"
            node = self._first_nodes[key] = p.cast(node, self.dtype) if is_widened else node
            self.stand_ins[key] = Array(node, read_only=None if key in self.buffers else reason, scans=0)
        return self.stand_ins[key]

    def known_stand_in(self, value: Any) -> Array | None:
        if id(value) in self.parameters or id(value) in self.buffers:
            return self.stand_in(value)
        if type(value) is np.ndarray and value.base is not None:
            viewed = (x for x in self.parameters.values() if np.may_share_memory(x, value))
            return next((view for x in viewed if (view := self._same_view(value, x)) is not None), None)
        return None

    def _same_view(self, view: np.ndarray, parameter: np.ndarray) -> Array | None:
        if view.__array_interface__ == parameter.T.__array_interface__:
            return self.stand_in(parameter).T
        numbers = np.empty_like(parameter, INT)
        numbers[...] = np.arange(parameter.size).reshape(parameter.shape)
        if (places := same_view(view, {id(parameter): (parameter, numbers)})) is view:
            return None
        whole = self.stand_in(parameter)
        return Array(whole.reshape(-1)[np.array(places)].node, read_only=whole.read_only)

    def changed_buffers(self) -> list[tuple[np.ndarray, Node]]:
        changed = ((key, x.node) for key, x in self.stand_ins.items() if x.node is not self._first_nodes[key])
        return [(self.buffers[key], node) for key, node in changed if self.mode.updates_buffers]

    def gradients(self, outputs: Sequence[Node], seeds: Sequence[Node], sources: Sequence[Any]) -> list[Node]:
        """By nodes, and by parameters given as their arrays."""
        self.differentiated += [source for source in sources if isinstance(source, np.ndarray)]
        nodes = [self.stand_in(source).node if isinstance(source, np.ndarray) else source for source in sources]
        return traced_gradients(self, outputs, seeds, nodes)

    def next_stream(self) -> tuple[int, ...]:
        self.draws += 1
        return *self.mode.stream, self.draws

    def inside(self, holder: Any) -> AbstractContextManager[None]:
        self.entered[id(holder)] = holder
        return traced_attributes(holder, self)

    def run(self, holder: Any, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Call a method of `holder`, or a plain function."""
        entering(function)
        if self.adapts_names:
            function = adapted(
                function if inspect.isroutine(function) or holder is not function else _as_method(function)
            )
        kind: Any = type(holder)
        if not _adds_code(kind):
            return function(*arguments, **options)
        self.runs_users_code = True
        with self.inside(holder):
            return function(*arguments, **options)

    @contextmanager
    def inference(self) -> Iterator[None]:
        before = self.mode, self.context.training
        self.mode, self.context.training = self.mode._replace(training=False), False
        try:
            yield
        finally:
            self.mode, self.context.training = before

    def call(
        self, function: Any, x: Any, name: str | None = None, skips_own_code: bool = False, options: Options = None
    ) -> Batch:
        """A layer's output. `name` is the one that its container gives this use of it."""
        if self.mode.training and not self.buffers.keys() >= {*map(id, function.own_buffers.values())}:
            with self.inference():  # it is only consulted, so its statistics stay as they are
                return self.call(function, x, name, skips_own_code, options)
        self.runs_users_code |= bool(options)
        self._stack.append((function, name))
        try:
            if function.is_opaque and not skips_own_code:
                if options:
                    raise TypeError(f"{self.where()} has no compute, so it takes only arrays, not {', '.join(options)}")
                self.runs_users_code = True
                output = function.call_opaque(self, _anew(x))
            else:
                x = function.prepare(_anew(x))
                is_spread = isinstance(x, tuple) and _takes_several(type(function).compute)
                output = self.run(function, function.compute, *(x if is_spread else (x,)), **options or {})
                if output is None or isinstance(output, dict):
                    raise refusal(f"{self.where()} must return an array, or a tuple of arrays, from compute")
                output = _anew(output)
            if self.on_output:
                self.on_output(function, output)
            return output
        finally:
            self._stack.pop()

    @property
    def path(self) -> str:
        """The name of the layer that is running, such as "2.1"."""
        names, parent = [], self.functions[0]
        for function, name in self._stack:
            if name is None and function is not parent:
                name = next((prefix[:-1] for prefix, each in walk(parent) if each is function), "")
            names.append(name)
            parent = function
        return ".".join(filter(None, names))

    def where(self) -> str:
        with suspended():
            return f"layer {self.path}, {self._stack[-1][0]!r}," if self.path else repr(self._stack[-1][0])

    def shape_error(self, wanted: str, x: Batch) -> ShapeError:
        # Models may be tried on one row first, and users would look in vain for an array of that shape.
        shown = str(shape_of(x)).replace(f"({self.rows[0]},", "(batch,") if self.rows[0] == 1 else shape_of(x)
        return ShapeError(f"{self.where()} takes {wanted}, but got shape {shown}")

    def samples(self, nodes: Sequence[Node], data: Sequence[Rows] = ()) -> list[np.ndarray]:
        """Values that the nodes may take, for the first row of each data set: of those traced, or of `data`."""
        inputs: dict[Any, Any] = self.inputs | place.Place(len(self.rows)).inputs
        callees = {label: x[()] for label in self.constants if (x := inputs[label]).dtype == object}
        inputs |= {label: np.array(callee.as_sampled, np.object_) for label, callee in callees.items()}
        for data_set, rows in enumerate(data or self._data):
            for number, array in enumerate(rows.arrays):
                first = array[: rows.for_each_row] if len(array) else np.zeros((min(1, rows.count), *array.shape[1:]))
                inputs[place.DATA, data_set, number] = first
        with suspended():
            if all(self.rows):
                nodes = partitioned(nodes, (None,) * len(nodes), [Share(rows, 1) for rows in self.rows])
            unknown = (x for x in ordered(nodes) if x.op == "input" and x.setting not in inputs)
            return evaluate(nodes, inputs, {x: np.zeros(x.shape, x.dtype) for x in unknown})


def running() -> ModelTrace:
    if not isinstance(current.trace, ModelTrace):
        raise refusal("compute runs under a trace; call the layer itself, or its output")
    return current.trace


def in_model_type(x: Array) -> Array:
    dtype = running().dtype
    return x if x.dtype == dtype else Array(node_of(x, dtype))


def output_node(x: Any) -> Node:
    """Floats leave a model in its type."""
    node = node_of(x)
    return p.cast(node, running().dtype) if node.is_float else node
