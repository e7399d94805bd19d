"""How a product passes through the caches: its blocks, and what is packed or fetched ahead. No choice changes a bit."""

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .panels import is_contiguous
from .product_loops import LEFT_BLOCK_BYTES, Blocking
from .runtime.processor import LINE_BYTES, VECTOR_BYTES, lanes_of
from .tile import DEEPEST, HEIGHTS, WIDEST

_SLAB_ROWS, _COLD_BYTES = 240, 1 << 21
_PANELS_THAT_REPAY_PACKING, _LEAST_PACKED_BYTES = 4, 96 << 10
# With few rows, the right operand is read in place: in blocks so deep, and fetched so many panels ahead. The processor
# foresees rows of several lines by itself, if the block is shallow.
_FEW_ROWS, _READING_ONCE = (24, (128, 3)) if WIDEST * VECTOR_BYTES <= LINE_BYTES else (HEIGHTS[WIDEST], (16, 0))
_MOST_SWAPPED_ROWS, _DEPTH_A_SWAPPED_ROW = 16, 32
_SPARE_STEPS = 3  # between the tiles of a packed left operand, which would else share cache sets


def is_better_swapped(left: np.ndarray, right: np.ndarray) -> bool:
    """Whether to transpose a few rows and their result, in place of a large right operand."""
    if not left.ndim == right.ndim == 2 or is_contiguous(right, -1):
        return False
    most_rows = min(_MOST_SWAPPED_ROWS, len(right) // _DEPTH_A_SWAPPED_ROW)
    return len(left) <= most_rows < right.shape[1] and right.nbytes >= _LEAST_PACKED_BYTES


def _is_streamed(left: np.ndarray) -> bool:
    """Whether a left operand comes from memory, in order, but in steps that the processor would not foresee."""
    low, high = byte_bounds(left)
    return (
        high - low >= _COLD_BYTES and is_contiguous(left, -1) and min(left.strides) >= 0 and left.shape[-1] <= DEEPEST
    )


def blocking_of(right: np.ndarray, rows: int, depth: int, left: np.ndarray) -> Blocking:
    columns, panel_width = right.shape[-1], WIDEST * lanes_of(right.dtype)
    few_rows = rows <= _FEW_ROWS
    is_near = columns <= 4 * panel_width and columns * right.itemsize % LINE_BYTES == 0  # its rows' lines, in the cache
    direct = right.flags.c_contiguous and (columns <= panel_width or few_rows or is_near)
    is_read_once = direct and few_rows and columns > 2 * panel_width
    deepest, panels_ahead = _READING_ONCE if is_read_once else (DEEPEST, int(not direct))
    block_depth = max(1, -(-depth // max(1, -(-depth // deepest))))
    packs_left = _is_worth_packing(left, right) and columns >= _PANELS_THAT_REPAY_PACKING * panel_width
    row_bytes = (block_depth + _SPARE_STEPS * packs_left) * right.itemsize
    block_rows = rows if columns <= panel_width else LEFT_BLOCK_BYTES // row_bytes
    blocks = -(-rows // block_rows)
    block_rows = -(-rows // (24 * blocks)) * 24
    # With nothing to pack, a slab of rows can go through all of the depth while it is in the cache.
    slab_rows = min(block_rows, _SLAB_ROWS) if direct and columns <= panel_width else block_rows * blocks
    sizes = slab_rows, min(slab_rows, block_rows), block_depth
    packed_left = _packed_offsets(*sizes[1:]) if packs_left else None
    return Blocking(*sizes, columns if direct else 0, panels_ahead, _is_streamed(left), packed_left)


def _is_worth_packing(left: np.ndarray, right: np.ndarray) -> bool:
    """Whether it is transposed, and large. A tile would use a fraction of each line, and the lines share cache sets."""
    is_transposed = left.ndim == right.ndim and left.strides[0] == left.itemsize and not is_contiguous(left, -1)
    return is_transposed and left.nbytes >= _LEAST_PACKED_BYTES


def _packed_offsets(rows: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the rows and the steps of a block in which each tile's numbers lie in the order that it reads them."""
    height = HEIGHTS[WIDEST]
    tile, row = np.divmod(np.arange(rows), height)
    return tile * height * (depth + _SPARE_STEPS) + row, np.arange(depth) * height
