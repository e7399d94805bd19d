"""Keep a process that users' code forks out of the run that it was copied from."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def ending_children() -> Iterator[None]:
    """A child ends where it would leave this block, and so neither trains on nor closes what its parent holds."""
    process, error = os.getpid(), None
    try:
        yield
    except BaseException as caught:
        error = caught
        raise
    finally:
        if os.getpid() != process:
            _exit(error)


def _exit(error: BaseException | None) -> None:
    """With the output and the status that Python would give."""
    status = 1
    try:
        match error:
            case None | SystemExit(code=None):
                status = 0
            case SystemExit(code=int(code)):
                status = code
            case SystemExit(code=message):
                print(message, file=sys.stderr)
            case _:
                traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
