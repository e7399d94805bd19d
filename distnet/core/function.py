"""The protocol that a layer and a whole network share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from . import inference
from .arguments import float_type, whole_number
from .arrays import Batch, as_input, like_batch, map_batch, members
from .context import Backward, Context
from .conversion import convert
from .errors import ShapeError
from .foreign import own_copy
from .tree import NamedArrays, Structure, matching, owned_arrays, split_name, walk


@dataclass(eq=False)
class Node:
    """A value in a graph that is being built: `function` applied to `inputs`."""

    function: ParametricFunction | None = None
    inputs: tuple[Node, ...] = ()

    def __repr__(self) -> str:
        return f"<output of {type(self.function).__name__}>" if self.function else "<Input>"


class ParametricFunction:
    """Maps a tensor to a tensor and has named parameters. The first axis is the batch.

    A subclass sets `self.parameters` and writes either `output` and `gradients`, or `forward`.
    """

    is_built_in: ClassVar[bool] = False
    _written_forward: ClassVar[Any] = None
    _dtype = np.dtype(np.float32)
    _frozen: frozenset[str] = frozenset()

    def __init_subclass__(cls) -> None:
        written = vars(cls)
        for name in ("parameters", "buffers"):  # written as a property or a default, they are still the layer's own
            if isinstance(written.get(name), property | cached_property | Mapping):
                setattr(cls, f"own_{name}", written[name])
                delattr(cls, name)
        if "forward" in written:
            cls._written_forward = written["forward"]
        elif "output" in written or "gradients" in written:
            cls.forward = ParametricFunction.forward  # type: ignore[method-assign]
        if written.keys() & {"forward", "output", "gradients"} and "is_built_in" not in written:
            cls.is_built_in = False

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
        if self.is_built_in:
            NamedArrays(self, store).update(arrays)
            return
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray) or (store == "own_parameters" and array.dtype.char not in "fd"):
                raise TypeError(f"{type(self).__name__}'s {name!r} must be a float32 or float64 NumPy array")
        vars(self)[store] = arrays if isinstance(arrays, dict) else dict(arrays)
        Structure.version += 1

    def children(self) -> dict[str, ParametricFunction]:
        """The functions in this one's attributes, alone or in lists, tuples and dicts."""

        def find(items: Any) -> Any:
            for name, value in items:
                if isinstance(value, ParametricFunction):
                    yield str(name), value
                elif isinstance(value, list | tuple | dict):
                    inner = value.items() if isinstance(value, dict) else enumerate(value)
                    yield from ((f"{name}.{rest}", child) for rest, child in find(inner))

        return dict(find(vars(self).items()))

    @property
    def dtype(self) -> np.dtype:
        """The type that the function computes in: that of its built-in layers, if it has any."""
        functions = [function for _, function in walk(self)]
        built_in = {f._dtype for f in functions if f.is_built_in and f.own_parameters}
        if len(built_in) > 1:
            raise ValueError("the model mixes float32 and float64 layers; call model.astype(...) on the whole")
        own = (array.dtype for function in functions for array in function.own_parameters.values())
        return built_in.pop() if built_in else next(own, max(function._dtype for function in functions))

    def __call__(self, *inputs: Any) -> Any:
        """On `dn.Input()` or other layers' results, add a step to a graph. On data, `output`."""
        if len(inputs) == 1 and isinstance(inputs[0], list | tuple) and any(isinstance(x, Node) for x in inputs[0]):
            inputs = tuple(inputs[0])
        if not any(isinstance(x, Node) for x in inputs):
            return self.output(inputs[0] if len(inputs) == 1 else inputs)
        if not all(isinstance(x, Node) for x in inputs):
            raise TypeError("in a graph, a layer takes dn.Input() or other layers' results, and nothing else")
        return Node(self, inputs)

    def output(self, x: Any) -> Batch:
        """The result in inference mode, in a new array."""
        if self.is_built_in:
            return inference.output(self, x)
        return map_batch(np.array, self._run(x, Context(self.dtype))[0])

    def gradients(self, x: Any, output_gradient: Any) -> tuple[Batch, dict[str, np.ndarray]]:
        """The gradients of `output` by its input and by each parameter, in new arrays."""
        context, gradients = Context.collecting(self)
        x = as_input(x, context.dtype)
        _, backward = self._run(x, context)
        found = backward(output_gradient)
        found = (None,) * len(members(x)) if found is None else members(found)
        filled = [
            np.zeros(a.shape, context.dtype) if g is None else np.array(g)
            for a, g in zip(members(x), found, strict=True)
        ]
        return like_batch(x, filled), gradients

    def _run(self, x: Any, context: Context) -> tuple[Batch, Backward]:
        if self._written_forward is None:
            raise NotImplementedError(f"{type(self).__name__} must define output and gradients, or forward")
        x = own_copy(as_input(x, context.dtype))
        context.local_rows = context.rows = len(members(x)[0])
        return self._written_forward(x, context)

    def forward(self, x: Batch, context: Context) -> tuple[Batch, Backward]:
        """One pass. `backward(output_gradient)` returns the input's gradient.

        It hands parameters' gradients to `context.add_gradient`, as its children's `backward` does.
        """

        kept = map_batch(np.copy, x) if context.differentiates else x  # the caller may go on to change x in place

        def backward(output_gradient: Batch) -> Batch:
            result = self.gradients(kept, output_gradient)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
                raise TypeError(f"{type(self).__name__}.gradients must return (input_gradient, {{name: gradient}})")
            parameters = self.parameters
            if missing := [name for name in self.own_parameters if name not in result[1]]:
                raise ValueError(f"{type(self).__name__}.gradients gave no gradient for {missing}")
            for name, gradient in result[1].items():
                if name not in parameters:
                    raise ValueError(f"{type(self).__name__}.gradients gave one for {name!r}, which is no parameter")
                context.add_gradient(parameters[name], gradient)
            return result[0]

        return self.output(x), backward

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

    def without_final(self, normalization: str) -> ParametricFunction | None:
        """This function less a last "softmax" or "sigmoid", sharing its weights, if it ends in one."""
        return None

    def draw(self, random: np.random.Generator) -> None:
        """Set this function's own parameters to starting values, in place. `initialize` calls it.

        Unless a layer writes its own, they are the values that it had before it was first trained.
        """
        for name, array in (self.own_parameters | self.own_buffers).items():
            if array.flags.writeable:
                array[...] = vars(self).get("_untrained", {}).get(name, array)

    def note_training(self) -> None:
        """Keep what the default `draw` returns to, so that no training leaks through `initialize`."""
        if type(self).draw is ParametricFunction.draw and "_untrained" not in vars(self):
            arrays = (self.own_parameters | self.own_buffers).items()
            vars(self)["_untrained"] = {name: array.copy() for name, array in arrays if array.flags.writeable}

    def initialize(self, seed: int = 0) -> Self:
        """Redraw all weights from `seed`."""
        seed = vars(self)["_seed"] = whole_number("seed", seed, least=0)
        done: set[int] = set()
        for index, (_, function) in enumerate(walk(self)):
            random = np.random.default_rng([seed, index])
            if id(function) in done:
                continue
            if function is not self and type(function).initialize is not ParametricFunction.initialize:
                function.initialize(int(random.integers(1 << 32)))
                done |= {id(inner) for _, inner in walk(function)}
            else:
                function.draw(random)
        return self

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
        Structure.version += 1
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
