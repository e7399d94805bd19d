"""Run a cost on one whole batch, on this rank alone."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..compile import place
from ..compile.rows import PARTIAL, Placement
from ..core.arrays import is_several, members, numeric, numeric_batch
from ..core.calls import with_runner
from ..core.errors import ShapeError
from ..core.form import Form, NamedForm, plain_targets, set_names
from ..core.matching import in_known_order
from ..core.parametrized import Parametrized
from ..core.running import Runner, Traced, key_of
from ..core.tracing import Mode, ModelTrace, Rows
from ..core.weights import plain_batch, without_masks
from ..tensor import primitives as p
from ..tensor.array import Array
from .measuring import Measurement

if TYPE_CHECKING:
    from .cost import Cost

type Arrays = Sequence[Sequence[np.ndarray]]  # those of each data set
# (the trace, each data set's arrays) -> the cost, what to differentiate it by, and how ranks would hold the gradients
type Measure = Callable[[ModelTrace, list[list[Array]]], tuple[Measurement, dict[Any, Any], Placement]]


def with_equal_rows(arrays: list[np.ndarray]) -> list[np.ndarray]:
    if not (rows := len(arrays[0])):
        raise ValueError("the batch is empty; at least one row is needed")
    if wrong := [len(array) for array in arrays if len(array) != rows]:
        raise ShapeError(f"the batch has {rows} rows, but y has {wrong[0]}; they must match")
    return arrays


def plain_data(cost: Cost, x: Any, y: Any, sample_weight: Any) -> tuple[Form | NamedForm, Arrays]:
    """Users' batch as plain arrays, and how those make it up."""
    cost.require_data(is_dict=isinstance(x, dict), has_targets=y is not None)
    if isinstance(x, dict):
        names = set_names(x, y, sample_weight)
        batches = [numeric_batch(x[name], f"x[{name!r}]") for name in names]
        data = [with_equal_rows(list(members(batch))) for batch in batches]
        rows, are_tuples = tuple(len(arrays[0]) for arrays in data), tuple(isinstance(b, tuple) for b in batches)
        return NamedForm(names, are_tuples, rows, (False,) * len(names), max(rows)), data
    model, count = cost.parametrized, len(y) if is_several(y) else int(y is not None)
    if y is None:
        x, rest = in_known_order(model, x), [] if sample_weight is None else [numeric(sample_weight, "sample_weight")]
    else:
        triples = [plain_batch(model, x, each, sample_weight) for each in (y if is_several(y) else (y,))]
        x, rest = triples[0][0], with_weights([triple[1:] for triple in triples], cost.scores_outputs_apart)
    inputs = numeric_batch(x, "x")
    form = Form(len(members(inputs)), isinstance(inputs, tuple), count, is_several(y))
    return form, [with_equal_rows([*members(inputs), *rest])]


def with_weights(pairs: Sequence[tuple[np.ndarray, np.ndarray | None]], apart: bool) -> list[np.ndarray]:
    """The targets and then the weights, as `Form` has them, from each array of targets with its own weights."""
    targets, given = [y for y, _ in pairs], [weights for _, weights in pairs if weights is not None]
    if apart and given:
        return [*targets, *(plain_targets([y], weights, apart=True)[1] for y, weights in pairs)]
    shared: Any = given[0] if given else None
    for weights in given[1:]:  # what any of them leaves out is left out
        shared = without_masks(np.ma.MaskedArray(weights, weights == 0), shared)[1]
    return targets if shared is None else [*targets, shared]


def make_room(runner: Runner, data_sets: int) -> None:
    """Before a trace of so many data sets."""
    if (place.START, data_sets - 1) not in runner.place.inputs:
        runner.place = place.Place(data_sets)
        runner.forget()


def run_whole(runner: Runner, traced: Traced, data: Arrays) -> list[np.ndarray]:
    """The outputs for all rows of each data set, in new arrays."""
    if len(data) == 1:
        return runner.results(traced, data[0])
    program = runner.program(traced)
    for data_set, arrays in enumerate(data):
        program.load(arrays, data_set)
    program.run()
    return [output.copy() for output in program.outputs]


def value_and_gradients(
    cost: Cost,
    goal: str,
    form: Form | NamedForm,
    data: Arrays,
    measure: Measure,
    training: bool = False,
    model_type: np.dtype | None = None,
) -> tuple[float, dict[Any, np.ndarray]]:
    """Equal `goal`s must mean the same `measure`. With a `model_type`, the cost's own model is not run."""

    def build(trace: ModelTrace, arrays: list[list[Array]]) -> Any:
        found, sources, placement = measure(trace, arrays)
        seed = p.where(p.apply("equal", found.weight, 0), 0, p.divide(1, found.weight))
        gradients = ((each, placement) for each in trace.gradients([found.loss], [seed], [*sources.values()]))
        return [(found.loss, PARTIAL), (found.weight, PARTIAL), *gradients], (found.shapes, list(sources))

    def work(runner: Runner) -> tuple[list[np.ndarray], Traced]:
        make_room(runner, len(data))
        runner.place.set_rows(0, 0)
        key = goal, training, form, *map(key_of, data)
        if not (traced := runner.cached(key)):
            request = cost.request([Rows(len(arrays[0]), arrays) for arrays in data], build, Mode(training))
            request.model = request.model if model_type is None else Parametrized().astype(model_type)
            traced = runner.traced(key, request)
        return run_whole(runner, traced, data), traced

    (loss, weight, *gradients), traced = with_runner(cost, work)
    shapes, names = traced.form
    # Built-in losses give NaN for a target that they do not take.
    if isinstance(form, Form) and (traced.snapshot is None or not math.isfinite(loss)):
        cost.check_targets(shapes, *form.unpack(data[0])[1:])
    return float(loss / weight) if weight else 0.0, dict(zip(names, gradients, strict=True))
