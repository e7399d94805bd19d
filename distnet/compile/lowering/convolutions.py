"""Convolutions, as products that read their patches where they lie in the image, and pooling."""

import math

import numpy as np

from ...kernels import pooling, winograd
from ...kernels.elementwise import assign
from ...kernels.product import product
from ...kernels.runtime.tape import empty
from ...kernels.sparse import sparse_product
from ...tensor import windows
from ...tensor.graph import Node
from ..methods import SPARSE_LEFT, SPARSE_RIGHT, WINOGRAD
from . import phases
from .formulas import copy
from .machine import Machine, contiguous, lowers
from .patches import inside, patches
from .products import as_rows, finish_of, in_precision


@lowers("convolve")
def _convolve(machine: Machine, node: Node, x: np.ndarray, weight: np.ndarray, *extras: np.ndarray) -> np.ndarray:
    method, out, x, weight = node.setting, machine.new(node), contiguous(x), contiguous(weight)
    if not out.size:
        return out
    finish = finish_of(method, extras)
    if method.name == WINOGRAD:
        return winograd.convolve(method.scheme, x, weight, [before for before, _ in method.margins], out, **finish)
    left, right = patches(in_precision(method, x, -1), method.window), in_precision(method, weight, -2)
    return product(left, right, out, coming=machine.coming, **finish)


@lowers("convolve_to_weight")
def _to_weight(machine: Machine, node: Node, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    method, out, x, gradient = node.setting, machine.new(node), contiguous(x), contiguous(gradient)
    axes = gradient.ndim - 1
    if not gradient.size:
        assign(out, 0.0)
    elif method.name == SPARSE_RIGHT:
        sparse_product(as_rows(gradient).T, patches(x, method.window), np.moveaxis(out, -1, 0), axes)
    elif method.name == WINOGRAD:
        winograd.weight_gradient(method.scheme, x, gradient, [before for before, _ in method.margins], out)
    else:
        by_tap = np.moveaxis(patches(in_precision(method, x, 0), method.window), range(axes), range(-axes, 0))
        product(by_tap, in_precision(method, gradient, 0), out)
    return out


@lowers("convolve_to_input")
def _to_input(machine: Machine, node: Node, gradient: np.ndarray, weight: np.ndarray) -> np.ndarray:
    method, out, gradient, weight = node.setting, machine.new(node), contiguous(gradient), contiguous(weight)
    if not out.size:
        return out
    if method.name == SPARSE_LEFT:
        has_margins, places = any(map(any, method.margins)), math.prod(gradient.shape[1:-1])
        padded = assign(empty(windows.padded_shape(out.shape, method.margins), out.dtype) if has_margins else out, 0.0)
        by_output = np.moveaxis(weight, -1, 0)
        sparse_product(as_rows(gradient), by_output, patches(padded, method.window), gradient.ndim - 1, places)
        return copy(out, inside(padded, method.margins)) if has_margins else out
    if method.name == WINOGRAD:
        flipped = np.flip(weight, tuple(range(weight.ndim - 2))).swapaxes(-1, -2)
        reach = [size - 1 - before for size, (before, _) in zip(method.window.size, method.margins, strict=True)]
        return winograd.convolve(method.scheme, gradient, flipped, reach, out)
    return phases.input_gradient(gradient, weight, method, out)


@lowers("window_sum")
def _window_sum(machine: Machine, node: Node, x: np.ndarray) -> np.ndarray:
    window, scale = node.setting
    return pooling.summed(patches(contiguous(x), window), scale)


@lowers("window_max")
def _window_max(machine: Machine, node: Node, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    return pooling.largest(patches(contiguous(x), node.setting), with_winners=1 in machine.wanted_results[node])


@lowers("spread")
def _spread(machine: Machine, node: Node, pixels: np.ndarray, winners: np.ndarray | None = None) -> np.ndarray:
    (window, scale), out = node.setting, machine.new(node)
    targets = patches(out, window)
    overlaps = any(stride < size for stride, size in zip(window.stride, window.size, strict=True))
    if overlaps or targets.size != out.size:
        assign(out, 0.0)
    pooling.spread(targets, contiguous(pixels), scale, winners, accumulate=overlaps)
    return out
