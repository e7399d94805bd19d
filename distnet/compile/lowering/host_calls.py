"""The steps that run in Python, between the kernels."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...kernels.runtime.tape import empty, host
from ...tensor.evaluator import value_of
from ...tensor.graph import Node
from ...tensor.opaque import RowsHere
from .. import place
from .formulas import copied, copy
from .machine import Machine, lowers


def _stationary(machine: Machine, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """In a scan only kernels follow the arrays that move with each turn, so Python gets copies."""
    return arrays if machine.arguments is None else [copied(x) for x in arrays]


@lowers("map", "routine")
def _in_numpy(machine: Machine, node: Node, *arrays: np.ndarray) -> np.ndarray:
    inputs, out = _stationary(machine, arrays), machine.new(node, anywhere=machine.arguments is None)
    if out.size:
        host(partial(lambda out, *inputs: np.copyto(out, value_of(node, inputs, {})), out, *inputs))
    return out


@lowers("checked")
def _checked(machine: Machine, node: Node, *arrays: np.ndarray) -> np.ndarray:
    host(
        partial(lambda x, is_wrong: is_wrong.any() and value_of(node, (x, is_wrong), {}), *_stationary(machine, arrays))
    )
    return machine.viewing(node, arrays[0])


@lowers("sum_over_ranks")
def _sum_over_ranks(machine: Machine, node: Node, x: np.ndarray) -> np.ndarray:
    out = copy(machine.new(node, anywhere=False), x)
    assert machine.hooks.sum_in_place
    host(partial(machine.hooks.sum_in_place, out.reshape(-1)))
    return out


def _new_results(machine: Machine, node: Node) -> dict[int, np.ndarray]:
    wanted = machine.wanted_results[node].items()
    return {at: np.empty((), object) if x.dtype == object else empty(x.shape, x.dtype) for at, x in wanted}


@lowers("call")
def _call(machine: Machine, node: Node, callee: np.ndarray, *arrays: np.ndarray) -> dict[int, np.ndarray]:
    call, results, inputs, summer = (
        node.setting,
        _new_results(machine, node),
        machine.inputs,
        machine.hooks.sum_in_place,
    )
    backward = results.get(len(call.results))
    places = [at for at in results if at < len(call.results)]

    def run(*given: np.ndarray) -> None:
        here = None
        if call.share:
            data_set, length, for_each_row = call.share
            start, offset = (int(inputs[name, data_set]) * for_each_row for name in (place.START, place.OFFSET))
            here = RowsHere(length, len(given[0]), start, offset, summer)
        values, found_backward = callee.item()(given[: call.arrays], here, inputs)
        for at, out in zip(places, given[call.arrays :], strict=True):
            out[...] = values[at]
        if backward is not None:
            backward[()] = found_backward

    host(partial(run, *_stationary(machine, arrays[: call.arrays]), *(results[at] for at in places)))
    return results


@lowers("call_backward")
def _call_backward(machine: Machine, node: Node, backward: np.ndarray, *gradients: np.ndarray) -> dict[int, np.ndarray]:
    results, count = _new_results(machine, node), len(gradients)
    places = list(results)

    def run(*given: np.ndarray) -> None:
        found = backward.item()(given[:count], [at in places for at in range(len(node.setting.wanted))])
        for at, out in zip(places, given[count:], strict=True):
            out[...] = found[at]

    host(partial(run, *_stationary(machine, gradients), *results.values()))
    return results
