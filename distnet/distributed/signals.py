"""Signal handlers that hold for this process alone: a forked child gets back those that they replaced."""

import atexit
import ctypes
import os
import signal
import threading
from typing import Any

_SIGACTION_BYTES = 512  # more than struct sigaction needs on any platform
_sigaction = ctypes.CDLL(None).sigaction
_installed: list[Handler] = []
_forking = threading.local()


class Handler:
    """In force from its creation until `remove`."""

    def __init__(self, number: int, function: Any) -> None:
        self.number, self.function = number, function
        # Python does not know of handlers that C code installed, as MPICH does for SIGUSR1.
        self._native = ctypes.create_string_buffer(_SIGACTION_BYTES)
        _sigaction(number, None, self._native)
        self._earlier = signal.signal(number, function)
        _installed.append(self)

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
            signal.signal(self.number, signal.SIG_DFL if self._earlier is None else self._earlier)
            _sigaction(self.number, self._native, None)


def ignore_at_exit(number: int) -> None:
    process = os.getpid()
    atexit.register(lambda: os.getpid() == process and Handler(number, signal.SIG_IGN))


def _hold_signals() -> None:
    """One that reached a child before its handlers were put back would be lost."""
    numbers = {handler.number for handler in _installed}
    _forking.held = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.held)


def _restore_in_child() -> None:
    for handler in _installed[::-1]:
        if signal.getsignal(handler.number) == handler.function:  # and not one that the script has set since
            handler.remove()
    _installed.clear()
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_in_child)
