"""A function's `output`, `gradients` and `forward`, each derived from its `compute`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..compile.lowering import Hooks
from ..compile.rows import PARTIAL, Placement, Split
from ..tensor import primitives as p
from ..tensor.array import Array
from ..tensor.graph import Node, ordered, users_of
from ..tensor.operands import node_of
from .arrays import Batch, blocks, like_batch, members, numeric_batch, shape_of
from .errors import ShapeError
from .opaque import Backward, ForwardContext, ShapeChanged
from .running import Build, Request, Runner, Traced, key_of
from .tracing import Mode, ModelTrace, Rows, output_node


def with_runner[Result](holder: Any, work: Callable[[Runner], Result]) -> Result:
    """A layer whose output has another shape than at the last call is looked at anew."""
    runner = holder.take_runner()
    was_known = bool(runner.notes)
    try:
        result = work(runner)
    except ShapeChanged:
        if not was_known:
            raise
        result = work(runner := Runner())
    holder.return_runner(runner)
    return result


def _by_rows(nodes: Sequence[Node], length: int) -> list[tuple[Node, Placement]]:
    return [(node, Split(0) if node.shape[:1] == (length,) else "whole") for node in nodes]


def output_build(function: Any, is_tuple: bool, skips_own_code: bool = False) -> Build:
    """`skips_own_code` runs `compute` itself, also where a subclass wraps it in an `output` of its own."""

    def build(trace: ModelTrace, data: list[list[Array]]) -> Any:
        output = trace.call(function, tuple(data[0]) if is_tuple else data[0][0], skips_own_code=skips_own_code)
        return _by_rows([output_node(y) for y in members(output)], len(data[0][0])), isinstance(output, tuple)

    return build


def _in_blocks(runner: Runner, traced: Traced, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    compiled, rows = traced.compiled, len(arrays[0])
    is_small = rows * sum(array[:1].size for array in arrays) < 256
    # A layer of the user's own may look across rows unseen.
    is_whole = is_small or compiled.calls_python or "whole" in compiled.placements or compiled.mixes_rows
    if is_whole or rows <= compiled.block_rows:
        runner.place.set_rows(0, 0)
        return runner.results(traced, arrays)
    results = [np.empty(node.shape, node.dtype) for node in compiled.graph]
    for block in blocks(0, rows, compiled.block_rows):
        for result, part in zip(
            results, runner.run_block(traced, [x[block] for x in arrays], block.start), strict=True
        ):
            result[block] = part
    return results


def output(function: Any, data: Any) -> Batch:
    x = numeric_batch(data, "x")
    arrays, is_tuple = members(x), isinstance(x, tuple)
    key = "output", is_tuple, key_of(arrays)

    def work(runner: Runner) -> Batch:
        traced = runner.cached(key) or runner.traced(
            key, Request(function, [Rows(len(arrays[0]), arrays)], output_build(function, is_tuple, True))
        )
        results = _in_blocks(runner, traced, arrays)
        return tuple(results) if traced.form else results[0]

    return with_runner(function, work)


def _as_floats(whole_numbers: Node, outputs: Sequence[Node]) -> list[Node]:
    """Their conversions, if they are only ever used as floats, as pixels are. Otherwise they have no gradient."""
    users, found, pending = users_of(ordered(outputs)), [], [whole_numbers]
    while pending:
        for user in users.get(pending.pop(), ()):
            if user.op != "reshape" and not (user.is_map("cast") and user.is_float):
                return []
            (pending if user.op == "reshape" else found).append(user)
    return found


def _gradients_build(function: Any, is_tuple: bool, count: int) -> Build:
    """The data are `count` inputs and then the outputs' gradients."""

    def build(trace: ModelTrace, data: list[list[Array]]) -> Any:
        inputs, given = data[0][:count], data[0][count:]
        outputs = [node for node, _ in output_build(function, is_tuple, True)(trace, [inputs])[0]]
        if [y.shape for y in outputs] != [g.shape for g in given]:
            shapes = (shape_of(tuple(each)) if len(each) > 1 else each[0].shape for each in (outputs, given))
            raise ShapeError("{} gave shape {}, but got a gradient of {}".format(repr(function), *shapes))
        pairs = [(y, node_of(g, y.dtype)) for y, g in zip(outputs, given, strict=True) if y.is_float]
        arrays = list(trace.parameters.values())
        sources = [[x.node] if x.dtype.kind == "f" else _as_floats(x.node, outputs) for x in inputs]
        flat = [*itertools.chain(*sources), *arrays]
        parts = iter(trace.gradients([y for y, _ in pairs], [g for _, g in pairs], flat))
        found = []
        for x, each in zip(inputs, sources, strict=True):
            terms = [p.reshape(p.cast(next(parts), trace.dtype), x.shape) for _ in each]
            found.append(functools.reduce(p.add, terms, p.full(x.shape, 0, trace.dtype)))
        found += parts
        return [*((node, Split(0)) for node in found[:count]), *((node, PARTIAL) for node in found[count:])], arrays

    return build


def gradients(function: Any, data: Any, output_gradient: Any) -> tuple[Batch, dict[str, np.ndarray]]:
    x, given = numeric_batch(data, "x"), members(numeric_batch(output_gradient, "output_gradient"))
    inputs, is_tuple = members(x), isinstance(x, tuple)
    arrays, count = (*inputs, *given), len(inputs)
    if len(given[0]) != len(inputs[0]):
        raise ShapeError(f"{function!r} was given {len(inputs[0])} rows, but got a gradient of {shape_of(given[0])}")

    def work(runner: Runner) -> list[np.ndarray]:
        request = Request(function, [Rows(len(inputs[0]), arrays)], _gradients_build(function, is_tuple, count))
        runner.place.set_rows(0, 0)
        return runner.results(runner.traced(("gradients", is_tuple, count, key_of(arrays)), request), arrays)

    found = with_runner(function, work)
    return like_batch(x, found[:count]), dict(zip(function.parameters, found[count:], strict=True))


def forward(function: Any, data: Any, context: ForwardContext) -> tuple[Batch, Backward]:
    """For a layer inside one that writes `forward`. Its backward computes the output again, from the same draws."""
    x, here, mode = numeric_batch(data, "x"), context.here, context.mode
    inputs, is_tuple = (
        [np.array(each) if context.gradients is not None else each for each in members(x)],
        isinstance(x, tuple),
    )
    length = len(inputs[0])
    factor, rest = divmod(length, max(1, here.own))
    is_split = here.sum_in_place is not None and not rest and factor > 0
    rows, factor = (length, 1) if rest or not factor else (here.rows if is_split else length // factor, factor)
    hooks = Hooks(here.sum_in_place) if is_split else None

    def run(goal: str, arrays: Sequence[np.ndarray], build: Build, mode: Mode) -> tuple[Traced, list[np.ndarray]]:
        with function.runner() as runner:
            key = goal, is_tuple, rows, mode, key_of(arrays)
            runner.place.set_run(context.key, here.offset == 0 and not context.has_no_rows)
            runner.place.set_step(context.step)
            runner.place.set_rows(here.start + (0 if is_split else here.offset), here.offset if is_split else 0)
            traced = runner.traced(key, Request(function, [Rows(rows, arrays, factor)], build, mode))
            own = [array[:0] for array in arrays] if context.has_no_rows and is_split else arrays
            outputs = runner.run(traced, own, here.own if is_split else None, hooks)
            traced.store_buffers(outputs)
            runner.place.set_run(0, True)
            runner.place.set_step(0)
            return traced, [output.copy() for output in outputs[: len(outputs) - len(traced.buffers)]]

    def padded(array: np.ndarray) -> np.ndarray:
        return np.ones((length, *array.shape[1:]), array.dtype) if context.has_no_rows else array

    traced, outputs = run("forward", inputs, output_build(function, is_tuple, True), mode)
    context.mode = context.mode._replace(draws=traced.draws)

    def backward(output_gradient: Any) -> Batch:
        given = [np.asarray(each) for each in (output_gradient if traced.form else (output_gradient,))]
        if any(each.shape[:1] != (length,) for each in given):
            raise ShapeError(f"{function!r} was given {length} rows, but got a gradient of {shape_of(tuple(given))}")
        build = _gradients_build(function, is_tuple, len(inputs))
        again, found = run("backward", [*inputs, *given], build, mode._replace(updates_buffers=False))
        for parameter, gradient in zip(again.form, found[len(inputs) :], strict=True):
            context.add_gradient(parameter, gradient)
        return like_batch(x, [padded(each) for each in found[: len(inputs)]])

    return tuple(map(padded, outputs)) if traced.form else padded(outputs[0]), backward
