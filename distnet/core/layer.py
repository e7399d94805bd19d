"""The base of the layers that a file can name: their settings say which arrays they have."""

import inspect
import itertools
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..kernels.runtime.workspace import aligned_zeros
from .arrays import Batch, map_batch
from .function import ParametricFunction
from .tracing import in_model_type, running

Shapes = dict[str, tuple[int, ...]]
_layers_built = itertools.count()


class Layer(ParametricFunction):
    """A subclass keeps each constructor argument in an attribute of the same name, and writes `compute`."""

    has_fixed_arrays = True
    is_base: ClassVar[bool] = True  # where a class says so itself, it cannot run, and no file may name it
    input_axes: ClassVar[tuple[str, ...] | None] = None  # None: any; "..." stands for any further axes
    keeps_input_type: ClassVar[bool] = False  # else `compute` gets the model's, which may round the data
    takes_several: ClassVar[bool] = False
    takes_anything: ClassVar[bool] = False  # containers leave the checks to their children
    keeps_range: ClassVar[tuple[str, ...]] = ()  # the normalizations whose results still are such after this layer

    by_name: ClassVar[dict[str, type[Layer]]] = {}  # the only classes that a model file can name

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

    def __setattr__(self, name: str, value: Any) -> None:
        """A new setting is checked as the constructor would, and must suit the arrays that the layer has."""
        if isinstance(value, np.ndarray) and name in ("weight", "bias") and name in self.own_parameters:
            raise AttributeError(f"to change this parameter, write layer.parameters[{name!r}] = values")
        if name in vars(self) and name in (settings := self.settings()) and not self.takes_anything:
            changed = object.__new__(_built_in_kind(type(self)))
            if self.has_exact_buffers:
                raise AttributeError(f"{name} follows from the statistics; make a new {type(self).__name__}")
            changed.__init__(*self.parts(), **settings | {name: value})  # type: ignore[misc]
            if "own_parameters" in vars(self) and changed.shapes() != self.shapes():
                raise ValueError(
                    f"{self!r} has its weights already, and {name}={value!r} needs others; make a new layer"
                )
            value = getattr(changed, name)
        super().__setattr__(name, value)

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
        return {name: getattr(self, name) for name in _setting_names(_built_in_kind(type(self)))}

    def parts(self) -> list[ParametricFunction]:
        """The functions that `from_settings` needs, in order."""
        return []

    @classmethod
    def from_settings(cls, settings: dict[str, Any], parts: list[ParametricFunction]) -> Layer:
        return cls(**settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.settings().items())})"

    def ends_in(self, _normalization: str) -> bool | None:
        return False if type(self).compute is _built_in_kind(type(self)).compute and not self.is_opaque else None

    def prepare(self, x: Batch) -> Batch:
        if self.takes_anything:
            return x
        if isinstance(x, tuple) != self.takes_several:
            wanted = "two or more arrays" if self.takes_several else "one array (dn.Graph routes several)"
            raise running().shape_error(wanted, x)
        self._check_shape(x)
        return x if self.keeps_input_type else map_batch(in_model_type, x)

    def _check_shape(self, x: Batch) -> None:
        """An axis named after an attribute, such as `inputs`, must have that size."""
        if self.input_axes is None:
            return
        sizes = [getattr(self, axis, axis) for axis in self.input_axes]
        fixed = [size for size in sizes if size != "..."]
        has_rank = x.ndim > len(fixed) if "..." in sizes else x.ndim == len(fixed) + 1
        pairs = zip(reversed(fixed), reversed(x.shape), strict=False)
        if not has_rank or any(isinstance(size, int) and size != given for size, given in pairs):
            shown = [size for size in sizes if size != "..." or x.ndim > len(fixed) + 1]
            raise running().shape_error(f"shape (batch, {', '.join(map(str, shown))})", x)


def _built_in_kind(kind: type) -> type[Layer]:
    return next(base for base in kind.__mro__ if base.__module__.startswith("distnet."))


def _setting_names(kind: type[Layer]) -> list[str]:
    arguments = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return [each.name for each in arguments if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
