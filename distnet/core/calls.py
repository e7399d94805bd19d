"""A function's `output` and `gradients`, each derived from its `compute`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..compile import place
from ..compile.methods import density_of
from ..compile.program import Program
from ..compile.rows import PARTIAL, Placement, Split
from ..kernels.runtime.redirection import LEAST_BYTES
from ..kernels.runtime.workspace import aligned_empty
from ..tensor import primitives as p
from ..tensor.array import Array
from ..tensor.graph import Node, ordered, users_of
from ..tensor.operands import node_of
from ..tensor.trace import current
from .arrays import Batch, blocks, like_batch, members, numeric_batch, shape_of
from .errors import ShapeError
from .opaque import ShapeChanged, note_inner_layer
from .repeatable import probes_by_other_threads, probes_so_far
from .running import Build, Guard, Request, Runner, Traced, is_small, key_of
from .tracing import ModelTrace, Options, Rows, is_eager, output_node


def with_runner[Result](holder: Any, work: Callable[[Runner], Result]) -> Result:
    """A layer whose output has another shape than at the last call is looked at anew."""
    runner = holder.take_runner()
    was_known, probes = bool(runner.notes), probes_by_other_threads()
    try:
        result = work(runner)
    except ShapeChanged:
        if not was_known:
            raise
        result = work(runner := Runner())
    while probes != (probes := probes_by_other_threads()):
        result = work(runner)
    holder.return_runner(runner)
    return result


def _by_rows(nodes: Sequence[Node], length: int) -> list[tuple[Node, Placement]]:
    return [(node, Split(0) if node.shape[:1] == (length,) else "whole") for node in nodes]


def output_build(function: Any, is_tuple: bool, skips_own_code: bool = False, options: Options = None) -> Build:
    """`skips_own_code` runs `compute` itself, also where a subclass wraps it in an `output` of its own."""

    def build(trace: ModelTrace, data: list[list[Array]]) -> Any:
        output = trace.call(function, tuple(data[0]) if is_tuple else data[0][0], None, skips_own_code, options)
        return _by_rows([output_node(y) for y in members(output)], len(data[0][0])), isinstance(output, tuple)

    return build


def _runs_whole(traced: Traced, arrays: Sequence[np.ndarray]) -> bool:
    compiled = traced.compiled
    # A layer of the user's own may look across rows unseen.
    if sum(array.size for array in arrays) < 256 or compiled.calls_python or "whole" in compiled.placements:
        return True
    return compiled.mixes_rows or (len(arrays[0]) <= compiled.block_rows and is_small(traced, arrays))


def _in_blocks(runner: Runner, traced: Traced, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    compiled, rows = traced.compiled, len(arrays[0])
    results = [aligned_empty(node.shape, node.dtype) for node in compiled.graph]
    for block in blocks(0, rows, compiled.block_rows):
        runner.run_block(traced, [x[block] for x in arrays], block.start, [result[block] for result in results])
    return results


def _repeater(program: Program, guard: Guard, like: np.ndarray) -> Callable[[np.ndarray], Any] | None:
    """For a small model, finding the program again would take longer than running it."""
    shape, dtype, (result,), target = like.shape, like.dtype, program.outputs, program.inputs.get((place.DATA, 0, 0))
    holds, replay, probes = guard.holds, program.tapes[0].replay, probes_so_far()
    seen = probes.copy()

    def repeat(x: np.ndarray) -> Any:
        if x.shape != shape or x.dtype is not dtype or current.opaque_context or not holds() or is_eager():
            return None
        target[...] = x  # type: ignore[index]
        replay()
        return result.copy() if probes == seen else None

    return None if target is None or max(like.nbytes, result.nbytes) >= LEAST_BYTES else repeat


def output(function: Any, data: Any, options: Options = None) -> Batch:
    if type(data) is np.ndarray and not options and (result := function.repeat_last_call(data)) is not None:
        return result
    x = numeric_batch(data, "x")
    arrays, is_tuple = members(x), isinstance(x, tuple)
    densities = (density_of(arrays[0]),)
    key = "output", is_tuple, bool(options), key_of(arrays), densities

    def work(runner: Runner) -> Batch:
        if not (traced := runner.cached(key)):
            build = output_build(function, is_tuple, not options, options)
            traced = runner.traced(
                key,
                Request(
                    function, [Rows(len(arrays[0]), arrays)], build, densities=densities, is_known_by_key=not options
                ),
            )
        note_inner_layer(traced.compiled)
        if not _runs_whole(traced, arrays):
            results = _in_blocks(runner, traced, arrays)
        else:
            runner.place.set_rows(0, 0)
            results = runner.results(traced, arrays)
            if not (is_tuple or traced.form) and is_small(traced, arrays) and (guard := runner.guard_of(key)):
                runner.last_call = _repeater(runner.program(traced), guard, arrays[0])
        return tuple(results) if traced.form else results[0]

    return with_runner(function, work)


def _as_floats(whole_numbers: Node, outputs: Sequence[Node]) -> list[Node]:
    """Their conversions, if they are only ever used as floats, as pixels are. Otherwise they have no gradient."""
    users, found, pending = users_of(ordered(outputs)), list[Node](), [whole_numbers]
    while pending:
        for user in users.get(pending.pop(), ()):
            if user.op != "reshape" and not (user.is_map("cast") and user.is_float):
                return []
            (pending if user.op == "reshape" else found).append(user)
    return found


def gradients_build(function: Any, is_tuple: bool, count: int) -> Build:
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
        request = Request(function, [Rows(len(inputs[0]), arrays)], gradients_build(function, is_tuple, count))
        runner.place.set_rows(0, 0)
        return runner.results(runner.traced(("gradients", is_tuple, count, key_of(arrays)), request), arrays)

    found = with_runner(function, work)
    return like_batch(x, found[:count]), dict(zip(function.parameters, found[count:], strict=True))
