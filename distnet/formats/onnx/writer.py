"""Collects the nodes and the constants of an ONNX graph, under names that never clash."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...tensor.graph import FLOAT64, INT, Node
from .constants import Held, held
from .formulas import ROWS, Formula, Size


class Writer:
    """`inputs` has the name for the label of each of the model's inputs. Only weights get names from `reserved`."""

    def __init__(self, onnx: Any, inputs: dict[Any, str], outputs: Sequence[str], reserved: Iterable[str]) -> None:
        self._onnx, self.inputs = onnx, inputs
        self._ends = {"", *inputs.values(), *outputs}
        self._taken, self._serials = {*self._ends, *reserved}, itertools.count()
        self.nodes: list[Any] = []
        self._outermost, self._once = self.nodes, dict[Any, str]()
        self.constants: dict[Held, Any] = {}

    def new_name(self, stem: str) -> str:
        return next(name for serial in self._serials if (name := f"{stem}_{serial}") not in self._taken)

    def several(
        self, operator: str, inputs: Sequence[str], outputs: list[str], title: str = "", **settings: Any
    ) -> Any:
        self.nodes.append(self._onnx.helper.make_node(operator, inputs, outputs, title + outputs[0], **settings))
        return outputs

    def node(self, operator: str, *inputs: str, **settings: Any) -> str:
        return self.several(operator, inputs, [self.new_name(operator)], **settings)[0]

    def cast(self, x: str, dtype: np.dtype) -> str:
        return self.node("Cast", x, to=self._onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def stored(self, label: Held) -> str:
        if label not in self.constants:
            name = label.name if label.name not in (None, *self._ends) else self.new_name(label.name or "constant")
            self.constants[label] = self._onnx.numpy_helper.from_array(label.values, name)
        return self.constants[label].name

    def constant(self, value: Any, dtype: np.dtype = INT) -> str:
        array = np.asarray(value, dtype)
        return self.stored(held(array).setting if array.ndim else Held(array, None, (dtype, array.tobytes())))

    @contextmanager
    def _writing_to(self, nodes: list[Any]) -> Iterator[None]:
        before, self.nodes = self.nodes, nodes
        yield
        self.nodes = before

    def once(self, key: Any, write: Callable[[], str]) -> str:
        """A value that follows from the row count alone, and that every subgraph may read."""
        if key not in self._once:
            with self._writing_to(self._outermost):
                self._once[key] = write()
        return self._once[key]

    def number(self, value: float | Formula, dtype: np.dtype = INT) -> str:
        if not isinstance(value, Formula):
            return self.constant(value, dtype)
        return self.once((value, dtype), lambda: self._formula(value, dtype))

    def _formula(self, formula: Formula, dtype: np.dtype) -> str:
        if (formula, dtype) == (ROWS, INT):
            return self.node("Gather", self.node("Shape", next(iter(self.inputs.values()))), self.constant(0))
        count = self.number(ROWS)
        if formula.stride > 1:
            count = self.node(
                "Div", self.node("Add", count, self.constant(formula.offset)), self.constant(formula.stride)
            )
        factors, exponents = (self.constant(each, FLOAT64) for each in zip(*formula.terms, strict=True))
        terms = self.node("Mul", self.node("Pow", self.cast(count, FLOAT64), exponents), self.unfolded(factors))
        value = self.node("ReduceSum", terms, keepdims=0)
        if formula.power != 1:
            value = self.node("Pow", value, self.constant(1 / formula.power, FLOAT64))
        value = self.node("Neg", value) if formula.sign < 0 else value
        return self.cast(value if dtype.kind == "f" else self.node("Round", value), dtype)

    def unfolded(self, x: str) -> str:
        """`x`, as no constant. onnxruntime rounds a single float64 to float32 when it merges it with an operator."""
        never = self.once("never", lambda: self.node("Less", self.number(ROWS), self.constant(0)))
        return self.node("Where", never, x, x)

    def vector(self, sizes: Sequence[Size | str]) -> str:
        """Of whole numbers, formulas and the names of scalars."""
        if not any(isinstance(size, Formula | str) for size in sizes):
            return self.constant(sizes)
        scalars = (size if isinstance(size, str) else self.number(size) for size in sizes)
        return self.node("Concat", *(self.node("Unsqueeze", each, self.constant([0])) for each in scalars), axis=0)

    def combined(self, operator: str, *sizes: Size | str) -> Size | str:
        """The "Add" or "Mul" of what `vector` takes."""
        if len(known := [size for size in sizes if isinstance(size, int | np.integer)]) == len(sizes):
            return int(sum(known) if operator == "Add" else math.prod(known))
        scalars = (size if isinstance(size, str) else self.number(size) for size in sizes)
        return functools.reduce(functools.partial(self.node, operator), scalars)

    def declared(self, name: str, dtype: np.dtype, shape: Sequence[Size | None]) -> Any:
        sizes = ["batch" if size == ROWS else None if isinstance(size, Formula) else size for size in shape]
        return self._onnx.helper.make_tensor_value_info(name, self._onnx.helper.np_dtype_to_tensor_dtype(dtype), sizes)

    def subgraph(self, arguments: Sequence[Node], results: Sequence[Node], write: Callable[..., Sequence[str]]) -> Any:
        """`write(*the arguments' names)` gives the results' names."""
        nodes, names = list[Any](), [self.new_name("argument") for _ in arguments]
        with self._writing_to(nodes):
            outputs = [self.node("Identity", name) for name in write(*names)]
        inputs, declared = (
            [self.declared(name, node.dtype, [None] * node.ndim) for name, node in zip(*pair, strict=True)]
            for pair in ((names, arguments), (outputs, results))
        )
        return self._onnx.helper.make_graph(nodes, self.new_name("graph"), inputs, declared)
