"""The base of the built-in layers, which write their mathematics once, as kernels, in `trace`."""

import inspect
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..kernels.elementwise import assign
from ..kernels.runtime.tape import empty
from ..kernels.runtime.workspace import aligned_zeros
from . import inference
from .arrays import Batch, as_input, like_batch, map_batch, members, numeric_batch, shape_of
from .context import Backward, Context
from .differentiation import differentiate
from .errors import ShapeError
from .function import ParametricFunction
from .tree import Watched

Shapes = dict[str, tuple[int, ...]]
_layers_built = itertools.count()


class Layer(Watched, ParametricFunction):
    """A subclass keeps each constructor argument in an attribute of the same name.

    `trace` runs once for each batch shape and is then replayed. So it may read shapes and settings,
    but touches the arrays' content through kernels alone, and never changes its inputs.
    """

    is_built_in: ClassVar[bool] = True
    input_axes: ClassVar[tuple[str, ...] | None] = None  # None: any; "..." stands for any further axes
    takes_ids: ClassVar[bool] = False
    takes_several: ClassVar[bool] = False
    takes_anything: ClassVar[bool] = False  # containers leave the checks to their children

    by_name: ClassVar[dict[str, type["Layer"]]] = {}  # the only classes that a model file can name

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("distnet.layers."):
            Layer.by_name[cls.__name__] = cls

    def __new__(cls, *_arguments: Any, **_settings: Any) -> Any:
        layer = super().__new__(cls)
        # Without `initialize`, the same script still draws the same weights on every run and rank.
        vars(layer)["_serial"] = next(_layers_built)
        return layer

    def __init__(self) -> None:
        """Without this, a layer with no settings would take any argument, such as an axis, and ignore it."""

    def parameter_shapes(self) -> Shapes:
        return {}

    def buffer_shapes(self) -> Shapes:
        return {}

    def starting_values(self, random: np.random.Generator) -> dict[str, Any]:
        """Values for parameters and buffers, by name. Those left out start at zero."""
        return {}

    def _allocate(self, random: np.random.Generator | None = None) -> None:
        # Arrays are made on first use: by then a container has said which activation follows.
        values = self.starting_values(random or np.random.default_rng([vars(self)["_serial"], 1, 1]))
        for store, shapes in self.shapes().items():
            is_new = store not in vars(self)
            if is_new:
                vars(self)[store] = {name: aligned_zeros(shape, self._dtype) for name, shape in shapes.items()}
            for name in shapes if is_new or random else ():
                vars(self)[store][name][...] = values.get(name, 0)

    def shapes(self) -> dict[str, Shapes]:
        return {"own_parameters": self.parameter_shapes(), "own_buffers": self.buffer_shapes()}

    @cached_property
    def own_parameters(self) -> dict[str, np.ndarray]:
        self._allocate()
        return self.own_parameters

    @cached_property
    def own_buffers(self) -> dict[str, np.ndarray]:
        self._allocate()
        return self.own_buffers

    def draw(self, random: np.random.Generator) -> None:
        self._allocate(random)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments."""
        kind = next(base for base in type(self).__mro__ if base.__module__.startswith("distnet."))
        arguments = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
        return {a.name: getattr(self, a.name) for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)}

    def parts(self) -> list[ParametricFunction]:
        """The functions that `from_settings` needs, in order."""
        return []

    @classmethod
    def from_settings(cls, settings: dict[str, Any], parts: list[ParametricFunction]) -> "Layer":
        return cls(**settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.settings().items())})"

    def trace(self, x: Batch, context: Context) -> tuple[Batch, Backward]:
        raise NotImplementedError

    def trace_checked(self, x: Batch, context: Context, **fused: Any) -> tuple[Batch, Backward]:
        if not self.takes_anything:
            if isinstance(x, tuple) != self.takes_several:
                wanted = "two or more arrays" if self.takes_several else "one array (dn.Graph routes several)"
                raise context.shape_error(self, wanted, x)
            self._check_shape(x, context)
            x = x if self.takes_ids else map_batch(context.real, x)
        return self.trace(x, context, **fused)

    def _check_shape(self, x: Batch, context: Context) -> None:
        """An axis named after an attribute, such as `inputs`, must have that size."""
        if self.input_axes is None:
            return
        sizes = [getattr(self, axis, axis) for axis in self.input_axes]
        fixed = [size for size in sizes if size != "..."]
        has_rank = x.ndim > len(fixed) if "..." in sizes else x.ndim == len(fixed) + 1
        pairs = zip(reversed(fixed), reversed(x.shape), strict=False)
        if not has_rank or any(isinstance(size, int) and size != given for size, given in pairs):
            shown = [size for size in sizes if size != "..." or x.ndim > len(fixed) + 1]
            raise context.shape_error(self, f"shape (batch, {', '.join(map(str, shown))})", x)

    def _fitting(self, output: Batch, gradients: Sequence[np.ndarray]) -> Batch:
        gradient = tuple(gradients) if len(gradients) > 1 else like_batch(output, list(gradients))
        if shape_of(gradient) != shape_of(output):
            raise ShapeError(f"{self!r} gave shape {shape_of(output)}, but got a gradient of {shape_of(gradient)}")
        return gradient

    def gradients(self, x: Any, output_gradient: Any) -> tuple[Batch, dict[str, np.ndarray]]:
        if not self.is_built_in:
            return super().gradients(x, output_gradient)
        dtype = inference.dtype_of(self)
        x, given = as_input(x, dtype), numeric_batch(output_gradient, "output_gradient")
        count = len(members(x))

        def run(arrays: tuple[np.ndarray, ...], context: Context) -> tuple[np.ndarray, ...]:
            inputs = arrays[:count]
            output, backward = self.trace_checked(like_batch(x, list(inputs)), context)
            found = backward(self._fitting(output, arrays[count:]))
            pairs = zip(inputs, (None,) * count if found is None else members(found), strict=True)
            return tuple(assign(empty(array.shape, dtype), 0.0) if part is None else part for array, part in pairs)

        arrays = (*members(x), *(np.require(array, dtype, ("C", "A", "E")) for array in members(given)))
        results, gradients = differentiate(self, arrays, run, key=(count, isinstance(x, tuple)))
        return like_batch(x, results), gradients

    def forward(self, x: Batch, context: Context) -> tuple[Batch, Backward]:
        x = as_input(x, context.dtype)
        output, backward = self.trace_checked(map_batch(np.array, x) if context.differentiates else x, context)

        def checked_backward(output_gradient: Any) -> Batch:
            given = members(output_gradient) if isinstance(output, tuple) else (output_gradient,)
            return backward(self._fitting(output, [np.require(a, context.dtype, ("C", "A", "E")) for a in given]))

        # The caller may change the input or the output in place, and `backward` may need the originals.
        return map_batch(np.array, output) if context.differentiates else output, checked_backward
