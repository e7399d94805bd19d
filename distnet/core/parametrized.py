"""Named parameters and buffers, one's own and those of the functions that one holds."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from .arguments import float_type, whole_number
from .conversion import convert
from .errors import ShapeError
from .tree import NamedArrays, matching, owned_arrays, split_name, walk


class Parametrized:
    """The half of a `ParametricFunction` that holds state."""

    has_fixed_arrays: ClassVar[bool] = False  # then its settings say which there are, and its `_dtype` their type
    has_exact_buffers: ClassVar[bool] = False  # then they come from data, and outlast `astype` and `initialize`
    _dtype = np.dtype(np.float32)
    _frozen: frozenset[str] = frozenset()

    def __init_subclass__(cls) -> None:
        written = vars(cls)
        for name in ("parameters", "buffers"):  # written as a property or a default, they are still the layer's own
            if isinstance(written.get(name), property | cached_property | Mapping):
                setattr(cls, f"own_{name}", written[name])
                delattr(cls, name)

    @cached_property
    def own_parameters(self) -> dict[str, np.ndarray]:
        """The parameters that belong to this function itself, not to a child."""
        return {}

    @cached_property
    def own_buffers(self) -> dict[str, np.ndarray]:
        return {}

    @property
    def parameters(self) -> NamedArrays:
        """Name to writable array, such as `"0.weight"`."""
        return NamedArrays(self, "own_parameters")

    @parameters.setter
    def parameters(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._set_arrays("own_parameters", arrays)

    @property
    def buffers(self) -> NamedArrays:
        """Arrays that are saved but not trained, such as running statistics."""
        return NamedArrays(self, "own_buffers")

    @buffers.setter
    def buffers(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._set_arrays("own_buffers", arrays)

    def _set_arrays(self, store: str, arrays: Mapping[str, np.ndarray]) -> None:
        if self.has_fixed_arrays:
            NamedArrays(self, store).update(arrays)
            return
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray) or (store == "own_parameters" and array.dtype.char not in "fd"):
                raise TypeError(f"{type(self).__name__}'s {name!r} must be a float32 or float64 NumPy array")
        vars(self)[store] = arrays if isinstance(arrays, dict) else dict(arrays)

    def children(self) -> dict[str, Any]:
        """The functions in this one's attributes, alone or in lists, tuples and dicts."""

        def find(items: Any) -> Any:
            for name, value in items:
                if isinstance(value, Parametrized):
                    yield str(name), value
                elif isinstance(value, list | tuple | dict):
                    inner = value.items() if isinstance(value, dict) else enumerate(value)
                    yield from ((f"{name}.{rest}", child) for rest, child in find(inner))

        return dict(find(vars(self).copy().items()))  # another thread may be adding to them

    @property
    def dtype(self) -> np.dtype:
        """The type that the function computes in: that of its built-in layers, if it has any."""
        functions = [function for _, function in walk(self)]
        fixed = {f._dtype for f in functions if f.has_fixed_arrays and f.own_parameters}
        if len(fixed) > 1:
            raise ValueError("the model mixes float32 and float64 layers; call model.astype(...) on the whole")
        own = (array.dtype for function in functions for array in function.own_parameters.values())
        return fixed.pop() if fixed else next(own, max(function._dtype for function in functions))

    def update(self, steps: Mapping[str, Any]) -> None:
        """Subtract `steps[name]` from each named parameter."""
        parameters = self.parameters.copy()
        for name, step in steps.items():
            if name not in parameters:
                raise KeyError(f"there is no parameter {name!r}; the names are {', '.join(parameters)}")
            if np.ndim(step) and np.shape(step) != parameters[name].shape:
                raise ShapeError(f"{name!r} has shape {parameters[name].shape}, but its step has {np.shape(step)}")
        self.note_training()
        children, below = self.children(), defaultdict[str, dict[str, Any]](dict)
        for name, step in steps.items():
            if name in self.own_parameters:
                self.own_parameters[name] -= step
            else:
                child, rest = split_name(name, children)
                below[child][rest] = step
        for child, childs_steps in below.items():
            children[child].update(childs_steps)

    def draw(self, random: np.random.Generator) -> None:
        """Set this function's own parameters to starting values, in place. `initialize` calls it.

        Unless a layer writes its own, they are the values that it had before it was first trained.
        """
        for name, array in (self.own_parameters | self.own_buffers).items():
            if array.flags.writeable:
                array[...] = vars(self).get("_untrained", {}).get(name, array)

    def note_training(self) -> None:
        """Keep what the default `draw` returns to, so that no training leaks through `initialize`."""
        if type(self).draw is Parametrized.draw and "_untrained" not in vars(self):
            arrays = (self.own_parameters | self.own_buffers).items()
            vars(self)["_untrained"] = {name: array.copy() for name, array in arrays if array.flags.writeable}

    def initialize(self, seed: int = 0) -> Self:
        """Redraw all weights from `seed`, but for the frozen ones."""
        seed = vars(self)["_seed"] = whole_number("seed", seed, least=0)
        done: set[int] = set()
        kept = [(array, array.copy()) for _, function in walk(self) for array in function.frozen_arrays()]
        for index, (_, function) in enumerate(walk(self)):
            random = np.random.default_rng([seed, index])
            if id(function) in done:
                continue
            if function is not self and type(function).initialize is not Parametrized.initialize:
                function.initialize(int(random.integers(1 << 32)))
                done |= {id(inner) for _, inner in walk(function)}
            else:
                function.draw(random)
            if not (kept or function.has_exact_buffers):
                vars(function).pop("input_names", None)
        for array, values in kept:
            array[...] = values
        return self

    @property
    def is_frozen(self) -> bool:
        """Whether it has parameters of its own, and all are frozen. Its buffers then stay as they are too."""
        return bool(self._frozen) and self._frozen >= self.own_parameters.keys()

    def frozen_arrays(self) -> list[np.ndarray]:
        frozen = [array for name, array in self.own_parameters.items() if name in self._frozen] if self._frozen else []
        return [
            array
            for array in (*frozen, *(self.own_buffers.values() if self.is_frozen else ()))
            if array.flags.writeable
        ]

    def astype(self, dtype: DTypeLike) -> Self:
        """Change to float32 or float64, in place. Attributes that hold the old arrays follow."""
        convert(self, float_type(dtype))
        return self

    @property
    def frozen(self) -> frozenset[str]:
        """The names of the parameters that training leaves alone."""
        return frozenset(full for full, owner, name, _ in owned_arrays(self, "own_parameters") if name in owner._frozen)

    def freeze(self, *patterns: str) -> Self:
        """Keep training from changing the parameters that match any name or glob, or all of them."""
        return self._set_frozen(patterns, True)

    def unfreeze(self, *patterns: str) -> Self:
        return self._set_frozen(patterns, False)

    def _set_frozen(self, patterns: tuple[str, ...], frozen: bool) -> Self:
        owners = {full: (owner, name) for full, owner, name, _ in owned_arrays(self, "own_parameters")}
        chosen = [full for pattern in patterns for full in matching(owners, pattern, "freeze")]
        for owner, name in map(owners.__getitem__, chosen if patterns else owners):
            vars(owner)["_frozen"] = owner._frozen | {name} if frozen else owner._frozen - {name}
        return self
