"""The protocol that a layer and a whole network share."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..tensor.errors import refusal
from ..tensor.opaque import RowsHere
from ..tensor.trace import current
from . import calls
from .arrays import Batch, like_batch, map_batch, members, numeric_batch
from .matching import in_known_order
from .nested_forward import nested_forward
from .opaque import Backward, ForwardContext, as_given, call_opaque, forward_from_gradients, run_forward, zero_gradients
from .parametrized import Parametrized
from .running import HasRunner
from .tracing import running


@dataclass(eq=False)
class Node:
    """A value in a `Graph` that is being built: `function` applied to `inputs`."""

    function: ParametricFunction | None = None
    inputs: tuple[Node, ...] = ()

    def through(self, function: ParametricFunction, inputs: tuple[Node, ...]) -> Node:
        """The result of a step whose first input this is."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<output of {type(self.function).__name__}>" if self.function else "<Input>"


class ParametricFunction(HasRunner, Parametrized):
    """Maps a tensor to a tensor and has named parameters. The first axis is the batch.

    A subclass sets `self.parameters` and writes `compute` in NumPy. What cannot be traced writes `output` and
    `gradients`, or `forward`, and is then opaque: one operation, whose Python runs at every step.
    """

    is_opaque: ClassVar[bool] = False
    writes_forward: ClassVar[bool] = False
    _written_forward: ClassVar[Any] = None
    call_opaque = call_opaque

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        written = (vars(kind).keys() for kind in cls.__mro__ if kind is not ParametricFunction)
        latest = next(
            (found for names in written if (found := names & {"compute", "forward", "output", "gradients"})), set()
        )
        cls.is_opaque, cls.writes_forward = bool(latest - {"compute"}), "forward" in latest
        if "forward" in vars(cls):
            cls._written_forward = vars(cls)["forward"]
        elif cls.is_opaque and not cls.writes_forward:
            cls.forward = forward_from_gradients  # type: ignore[method-assign, assignment]
        elif "compute" in vars(cls):
            cls._written_forward = None

    def compute(self, x: Any) -> Any:
        """The output, in NumPy. distnet calls it with stand-ins for arrays, and differentiates and compiles it."""
        raise NotImplementedError(f"{type(self).__name__} must define compute, or output and gradients, or forward")

    def prepare(self, x: Batch) -> Batch:
        """Check and convert the stand-ins that `compute` is about to get."""
        return x

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """On `dn.Input()` or other layers' results, add a step to a graph. On arrays, `output`.

        Inside another layer or an objective, it runs in the mode of that pass. `options` go on to `compute`.
        """
        if len(inputs) == 1 and isinstance(inputs[0], list | tuple) and any(isinstance(x, Node) for x in inputs[0]):
            inputs = tuple(inputs[0])
        if not any(isinstance(x, Node) for x in inputs):
            x = inputs[0] if len(inputs) == 1 else inputs
            if current.trace:
                return running().call(self, x, options=options)
            return calls.output(self, in_known_order(self, x), options) if options else self.output(x)
        if options or not all(isinstance(x, Node) for x in inputs):
            raise TypeError("in a graph, a layer takes dn.Input() or other layers' results, and nothing else")
        return inputs[0].through(self, inputs)

    def output(self, x: Any) -> Batch:
        """The result in inference mode, in a new array."""
        if current.trace:
            with running().inference():
                return running().call(self, x)
        if self._written_forward is None:
            return calls.output(self, in_known_order(self, x))
        return map_batch(np.array, self._run_forward(x, differentiates=False)[0])

    def gradients(self, x: Any, output_gradient: Any) -> tuple[Batch, dict[str, np.ndarray]]:
        """The gradients of `output` by its input and by each parameter, in new arrays."""
        if current.trace:
            raise refusal("gradients takes ordinary arrays; in traced code, write dn.derivative(layer(x), x)")
        if self._written_forward is None:
            return calls.gradients(self, in_known_order(self, x), output_gradient)
        _, backward, x, context = self._run_forward(x, differentiates=True)
        found = backward(output_gradient)
        pairs = zip(members(x), (None,) * len(members(x)) if found is None else members(found), strict=True)
        filled = [np.zeros(array.shape, context.dtype) if each is None else np.array(each) for array, each in pairs]
        totals = (total for _, total in (context.gradients or {}).values())
        return like_batch(x, filled), dict(zip(self.parameters, totals, strict=True))

    def _run_forward(self, data: Any, differentiates: bool) -> tuple[Batch, Backward, Batch, ForwardContext]:
        dtype = self.dtype
        x = as_given(numeric_batch(in_known_order(self, data), "x"), dtype)
        rows, gradients = (
            len(members(x)[0]),
            zero_gradients(self.parameters.values(), dtype) if differentiates else None,
        )
        context = ForwardContext(dtype, RowsHere(rows, rows, 0, 0, None), gradients=gradients)
        return *run_forward(self._written_forward, x, context, repr(self)), x, context

    def forward(self, x: Batch, context: Any) -> tuple[Batch, Backward]:
        """One pass, inside a layer that writes `forward`. `backward(output_gradient)` returns the input's gradient.

        It hands parameters' gradients to `context.add_gradient`, as its children's `backward` does.
        """
        return nested_forward(self, x, context)

    def ends_in(self, _normalization: str) -> bool | None:
        """Whether the output comes from a "softmax" or a "sigmoid". None where only a trace can tell."""
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
