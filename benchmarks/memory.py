"""The memory that a call takes."""

import re
from collections.abc import Callable
from pathlib import Path


def held(field: str) -> int:
    """In bytes, such as "VmRSS" or "Pss"."""
    text = Path("/proc/self/status").read_text() + Path("/proc/self/smaps_rollup").read_text()
    return 1024 * int(re.findall(rf"^{field}:\s+(\d+)", text, re.MULTILINE)[0])


def added_megabytes(call: Callable[[], object]) -> float:
    """By how much the process's peak during the call exceeds what it held before."""
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before = held("VmRSS")
    call()
    return (held("VmHWM") - before) / 1e6
