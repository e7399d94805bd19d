"""Penalties and constraints on one parameter."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from ..core.arguments import instance, real_number
from ..core.errors import ShapeError
from ..core.parametrized import Parametrized
from ..core.running import Request, Runner, Traced
from ..core.settings import describe
from ..core.tracing import ModelTrace, Rows
from ..core.tree import matching
from ..kernels.elementwise import Summed, formula, multiply, sum_columns, update
from ..kernels.functions import sign, sqrt
from ..kernels.runtime.tape import empty, host
from ..kernels.totals import square
from ..kernels.vectors import minimum
from ..tensor import primitives as p
from ..tensor.errors import Line, refusal
from ..tensor.operands import node_of
from ..tensor.randomness_guard import code_of
from ..tensor.trace import suspended

_READS_OTHERS = (
    "a regularizer is a function of the one parameter that it is given, but this reads trained ones from the model; "
    "make the penalty a term of a dn.Objective"
)


class Regularizer:
    """A subclass writes `gradient`, for a penalty, or `project`, for a constraint, or both."""

    elementwise: ClassVar[bool] = False  # if true, it may be given any flat slice of a parameter
    runs_in_python: ClassVar[bool] = True

    def gradient(self, weights: np.ndarray) -> Any:
        """What to add to the parameter's gradient, once a step."""
        return 0.0

    def project(self, weights: np.ndarray) -> None:
        """Change the parameter in place after each step."""

    def look_again(self) -> None:
        """What it reads from outside may have changed."""

    def trace_gradient(self, weights: np.ndarray, gradient: np.ndarray) -> None:
        def add() -> None:
            penalty = self.gradient(weights)
            if np.ndim(penalty) and np.shape(penalty) != weights.shape:
                raise ShapeError(f"{self!r} gave a gradient of shape {np.shape(penalty)} for {weights.shape}")
            np.add(gradient, penalty, out=gradient)

        host(add)

    def trace_projection(self, weights: np.ndarray) -> None:
        host(lambda: self.project(weights))

    def __repr__(self) -> str:
        return describe(self)


class _Penalized(Regularizer):
    """A plain function of one parameter, whose summed result is its penalty."""

    def __init__(self, penalty: Callable[[Any], Any], model: Parametrized | None) -> None:
        self.penalty, self._model, self._runner = penalty, model, Runner()
        self._traced: Traced | None = None

    def look_again(self) -> None:
        self._traced = None

    def gradient(self, weights: np.ndarray) -> Any:
        def build(trace: ModelTrace, data: Any) -> Any:
            source, trace.context = data[0][0][0], None  # type: ignore[assignment]
            node, penalty = source.node, node_of(trace.run(self.penalty, self.penalty, source.copy()))
            if self._model and (trace.stand_ins or any(trace.inputs[label].ndim for label in trace.constants)):
                with suspended():
                    trained = [x for name, x in self._model.parameters.items() if name not in self._model.frozen]
                    trace.differentiated += trained  # so that it is seen if a constant comes from one of them
                    if not trace.stand_ins.keys().isdisjoint(map(id, trained)):
                        code = code_of(self.penalty)
                        raise refusal(_READS_OTHERS, code and Line(code.co_filename, code.co_firstlineno))
            return [(trace.gradients([penalty], [p.full(penalty.shape, 1, penalty.dtype)], [node])[0], "whole")], None

        if self._traced is None:
            request = Request(Parametrized().astype(weights.dtype), [Rows(1, [weights[None]])], build)
            self._traced = self._runner.traced(None, request)
        return self._runner.run(self._traced, [weights[None]])[0]

    def __repr__(self) -> str:
        return describe(self.penalty)


def checked_regularizers(given: Any, model: Parametrized) -> dict[str, list[Any]]:
    """A list for each parameter's name, from a mapping of names or globs to one or several."""
    if not isinstance(given, Mapping | None):
        raise TypeError('regularizers must map names to regularizers, as in {"*.weight": dn.L2(1e-4)}')
    found: dict[str, list[Any]] = {}
    parameters = model.parameters.copy() if given else {}
    for pattern, listed in (given or {}).items():
        for each in listed if isinstance(listed, list | tuple) else [listed]:
            if isinstance(each, type | Parametrized) or not callable(each):
                instance("a regularizer", each, Regularizer, "dn.L2(1e-4), or a function of the weights")
            for name in matching(parameters, pattern, "regularizers"):
                found.setdefault(name, []).append(each)
    return found


def as_regularizer(given: Any, model: Parametrized | None = None) -> Regularizer:
    """`model` is the one that is trained with it."""
    return given if isinstance(given, Regularizer) else _Penalized(given, model)


class _AsKernels(Regularizer):
    runs_in_python = False

    def __init_subclass__(cls) -> None:
        if vars(cls).keys() & {"gradient", "project"}:
            raise TypeError("to write gradient or project, subclass dn.Regularizer")

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        weights = np.require(weights, np.result_type(weights, np.float32), "C")
        self.trace_gradient(weights, penalty := np.zeros_like(weights))
        return penalty

    def project(self, weights: np.ndarray) -> None:
        self.trace_projection(weights)

    def trace_gradient(self, weights: np.ndarray, gradient: np.ndarray) -> None:
        pass

    def trace_projection(self, weights: np.ndarray) -> None:
        pass


class _Penalty(_AsKernels):
    elementwise = True
    add_penalty: ClassVar[Any]

    def __init__(self, strength: float) -> None:
        self.strength = real_number("strength", strength, least=0)

    def trace_gradient(self, weights: np.ndarray, gradient: np.ndarray) -> None:
        update(self.add_penalty, (gradient,), gradient, weights, self.strength)


class L2(_Penalty):
    """Adds `strength * w` to the gradient."""

    @staticmethod
    @formula
    def add_penalty(g: Any, w: Any, strength: Any) -> Any:
        return g + strength * w


class L1(_Penalty):
    """Adds `strength * sign(w)` to the gradient."""

    @staticmethod
    @formula
    def add_penalty(g: Any, w: Any, strength: Any) -> Any:
        return g + strength * sign(w)


@formula
def _shrink_factor(squares: Any, limit: Any) -> Any:
    return minimum(limit / sqrt(squares), 1)


class MaxNorm(_AsKernels):
    """After each step, shrink the weights into each output (the last axis) to a norm of at most `limit`."""

    def __init__(self, limit: float) -> None:
        self.limit = real_number("limit", limit, above=0)

    def trace_projection(self, weights: np.ndarray) -> None:
        by_output = weights if weights.ndim > 1 else weights.reshape(-1, 1)
        factors = empty(by_output.shape[-1:], weights.dtype)
        update(_shrink_factor, (factors,), Summed(sum_columns(square, by_output).terms[:, 0]), self.limit)
        update(multiply, (by_output,), by_output, factors)
