"""Make the compiler cut even tiny arrays into blocks, and see whether it did."""

from contextlib import contextmanager
from unittest import mock

from distnet.compile import regions


@contextmanager
def in_tiny_blocks():
    """Yields a list of each region's block sizes and counts."""
    found, sizes = [], regions.Region.sizes
    tiny = {"_BLOCK_BYTES": 96, "_SMALLEST_BLOCK_BYTES": 48, "_LARGE_BYTES": 64, "_LEAST_PASSED_BYTES": 0}
    with (
        mock.patch.multiple(regions, **tiny),
        mock.patch.object(regions.Region, "sizes", lambda region: found.append(sizes(region)) or found[-1]),
    ):
        yield found
