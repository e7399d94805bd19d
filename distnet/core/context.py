"""What a layer may know of the pass that it is part of."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ..kernels import elementwise, precision, randomness, sparse
from ..kernels.runtime.tape import empty, host
from . import foreign
from .arrays import Batch, members, shape_of
from .errors import ShapeError

if TYPE_CHECKING:
    from .function import ParametricFunction

Backward = Callable[[Any], Any]
OuterProduct = Callable[[np.ndarray, np.ndarray, np.ndarray], None]  # (x, dy, out): out = x.T @ dy


def no_gradient(_output_gradient: Batch) -> None:
    """The backward of a layer with nothing to learn, on an input that needs no gradient."""


@elementwise.formula
def _uniform(_x: Any, uniform: Any, _setting: Any) -> Any:
    return uniform


@dataclass
class Context:
    """The mode, randomness keyed by row, a sum over ranks, and where gradients go.

    Users' layers need `training`, `rows`, `random`, `sum` and `add_gradient`.
    """

    dtype: np.dtype
    training: bool = False
    rows: int = 0  # of the global batch
    local_rows: int = 0
    bfloat16: bool = False
    updates_buffers: bool = False
    # A key, the step, and the first local row's place in the global batch. Replays read it anew.
    place: np.ndarray = field(default_factory=lambda: np.zeros(3, np.int64))
    sum_in_place: Callable[[np.ndarray], None] | None = None
    # A rank with no rows runs one for the sake of the sums over ranks, and contributes nothing.
    stands_in: bool = False
    # All four are keyed by the id of a parameter's array.
    gradients: dict[int, np.ndarray] = field(default_factory=dict)
    written: set[int] = field(default_factory=set)
    working_copies: dict[int, np.ndarray] = field(default_factory=dict)
    uses: Counter[int] = field(default_factory=Counter)
    differentiates: bool = False
    on_gradient: Callable[[int], None] | None = None
    takes_factors: Callable[[np.ndarray, np.ndarray, np.ndarray, OuterProduct], bool] | None = None
    on_output: Callable[[str, ParametricFunction, Batch], None] | None = None
    path: str = ""
    stream: tuple[int, ...] = ()
    draws: int = 0
    constants: list[np.ndarray] = field(default_factory=list)
    _densities: dict[int, tuple[weakref.ref[np.ndarray], float]] = field(default_factory=dict)

    @classmethod
    def collecting(cls, function: ParametricFunction, **settings: Any) -> tuple[Context, dict[str, np.ndarray]]:
        """A context for a local pass, and the new arrays that it adds each gradient to."""
        dtype, parameters = function.dtype, function.parameters.copy()
        named = {name: np.zeros(array.shape, dtype) for name, array in parameters.items()}
        gradients = {id(parameters[name]): gradient for name, gradient in named.items()}
        return cls(dtype, differentiates=True, gradients=gradients, **settings), named

    def random(self, shape: tuple[int, ...]) -> np.ndarray:
        """Uniform numbers in [0, 1) that follow from the seed, the step, the layer and each row's place."""
        return self.randomized(_uniform, 0.0)(empty(tuple(shape), self.dtype))

    def sum(self, array: Any) -> np.ndarray:
        """The sum over all ranks in training; a copy otherwise. Every rank must reach the call."""
        total = np.array(array, np.float64, order="C")
        self.sum_over_ranks(total)
        return total.astype(np.result_type(np.asarray(array).dtype, self.dtype))

    def add_gradient(self, parameter: np.ndarray, gradient: Any) -> None:
        """Add this rank's rows' part to the gradient of `parameter`, an array from `parameters`."""
        if not isinstance(gradient, elementwise.Summed):
            if np.shape(gradient) != parameter.shape:
                raise ShapeError(f"a parameter of shape {parameter.shape} got a gradient of shape {np.shape(gradient)}")
            is_float = isinstance(gradient, np.ndarray) and gradient.dtype in (np.float32, np.float64)
            gradient = gradient if is_float else np.asarray(gradient, np.float64)
        self.write_gradient(parameter, lambda out: elementwise.assign(out, gradient))

    def write_gradient(self, parameter: np.ndarray, write: Callable[[np.ndarray], object]) -> None:
        """Have `write(out)` compute a gradient straight into its place, unless none is wanted."""
        target = self.gradients.get(id(parameter))
        if target is None or self.stands_in:
            return
        if id(parameter) in self.written:
            write(part := empty(target.shape, target.dtype))
            elementwise.update(elementwise.add, (target,), target, part)
        else:
            write(target)
            self.written.add(id(parameter))
        if self.on_gradient:
            self.on_gradient(id(parameter))

    def write_outer_product(self, parameter: np.ndarray, x: np.ndarray, dy: np.ndarray, write: OuterProduct) -> None:
        """A gradient that is `x.T @ dy`, which a strategy may prefer to compute later, for all ranks' rows."""
        if not (self.takes_factors and self.takes_factors(parameter, x, dy, write)):
            self.write_gradient(parameter, lambda out: write(x, dy, out))

    def value(self, parameter: np.ndarray) -> np.ndarray:
        """Where a parameter's current value is: during `fit`, that may be the flat buffer."""
        self.uses[id(parameter)] += 1
        return self.working_copies.get(id(parameter), parameter)

    def operand(self, array: np.ndarray, summed_axis: int) -> np.ndarray:
        """A contiguous array in the precision of this pass's matrix products."""
        return precision.pairs(array, summed_axis) if self.bfloat16 else array

    def real(self, array: np.ndarray) -> np.ndarray:
        """The array in the model's type."""
        if array.dtype == self.dtype:
            return array
        result = elementwise.converted(array, self.dtype)
        if self.is_constant(array):
            self.constants.append(result)
        return result

    def is_constant(self, x: Batch) -> bool:
        """Whether nothing that is trained lies before `x`, so that its gradient is not needed."""
        return all(any(array is constant for constant in self.constants) for array in members(x))

    def density(self, array: np.ndarray) -> float:
        """The share of numbers that are likely not zero. It follows from the layers, never from the data."""
        known = self._densities.get(id(array))
        return known[1] if known and known[0]() is array else 1.0

    def thinned(self, array: np.ndarray, density: float) -> np.ndarray:
        """Note the array's `density`, so that products may skip its zeros."""
        if density < 1:
            self._densities[id(array)] = weakref.ref(array), density
        return array

    def skips_zeros(self, left: np.ndarray, rows: int, columns: int, runs: int = 1, rival: float = 1) -> bool:
        """Whether `sparse_product` takes under `rival` times the dense one's time, with `left` as `rows` rows."""
        cost = sparse.cost(self.density(left), rows, left.size // max(1, rows), runs, columns, left.dtype)
        return cost < rival * (precision.COST if self.bfloat16 else 1)

    def sum_over_ranks(self, array: np.ndarray) -> np.ndarray:
        if sum_in_place := self.sum_in_place:
            if self.stands_in:
                elementwise.assign(array, 0.0)
            host(lambda: sum_in_place(array))
        return array

    def next_stream(self) -> tuple[int, ...]:
        self.draws += 1
        return (*self.stream, self.draws)

    def randomized(self, function: Callable[..., Any], setting: float) -> Callable[[np.ndarray], np.ndarray]:
        """`x -> function(x, uniform, setting)`, with the same random numbers at each call."""
        stream, local_rows = randomness.derive_key(*self.next_stream()), self.local_rows

        def apply(x: np.ndarray) -> np.ndarray:
            # A layer that folds another axis into the batch still keeps each sample together.
            rows = local_rows if local_rows and len(x) % local_rows == 0 else len(x)
            return randomness.apply_random(function, x, setting, self.place, stream, rows)

        return apply

    def call(self, name: str, function: ParametricFunction, x: Batch, **fused: Any) -> tuple[Batch, Backward]:
        """Run a child of a built-in container, or a whole model, so that a tape can record it."""
        outer = self.path
        self.path = f"{outer}.{name}" if outer and name else outer or name
        try:
            if function.is_built_in:
                output, backward = function.trace_checked(x, self, **fused)  # type: ignore[attr-defined]
            else:
                output, backward = foreign.trace(function, x, self)
            if self.on_output:
                self.on_output(self.path, function, output)
        finally:
            self.path = outer
        if not self.differentiates:
            return output, no_gradient
        if self.is_constant(x) and not any(id(array) in self.gradients for array in function.parameters.values()):
            self.constants += members(output)
            return output, no_gradient
        return output, backward

    def call_sibling(self, name: str, function: ParametricFunction, x: Batch) -> tuple[Batch, Backward]:
        """Run a layer from inside the one that it was fused into."""
        own, self.path = self.path, self.path.rpartition(".")[0]
        try:
            return self.call(name, function, x)
        finally:
            self.path = own

    def shape_error(self, function: ParametricFunction, wanted: str, x: Batch) -> ShapeError:
        where = f"layer {self.path}, {function!r}," if self.path else repr(function)
        # Models are tried on one row first, and users would look in vain for an array of that shape.
        shown = str(shape_of(x)).replace("(1,", "(batch,")
        return ShapeError(f"{where} takes {wanted}, but got shape {shown}")
