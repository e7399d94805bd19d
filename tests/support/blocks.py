"""Make the compiler cut even tiny arrays into blocks, and see whether it did."""

from contextlib import contextmanager
from unittest import mock

from distnet.compile import blocks


@contextmanager
def in_tiny_blocks():
    """Yields a list of each region's block sizes and counts."""
    regions, sizes = [], blocks._Region.sizes
    tiny = {"_BLOCK_BYTES": 96, "_SMALLEST_BLOCK_BYTES": 48, "_LARGE_BYTES": 64, "_LEAST_PASSED_BYTES": 0}
    with (
        mock.patch.multiple(blocks, **tiny),
        mock.patch.object(blocks._Region, "sizes", lambda region: regions.append(sizes(region)) or regions[-1]),
    ):
        yield regions
