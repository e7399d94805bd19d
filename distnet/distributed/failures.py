"""Carry an error to other ranks, so that the same `except` clause catches it on all of them."""

import pickle
import socket
import traceback
from contextlib import suppress
from typing import Any

from ..core.errors import RankError


class Report:
    def __init__(self, error: Exception, rank: int) -> None:
        self._kind, self._message = _name(type(error)), str(error)
        self._origin = f"rank {rank} on {socket.gethostname()} failed:\n{''.join(traceback.format_exception(error))}"
        self._ancestry = [_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)][:-1]
        self._whole, self._arguments = _pickled(error), _pickled(error.args)
        self._attributes = {name: _pickled(value) for name, value in vars(error).items()}

    def is_like(self, error: BaseException) -> bool:
        return _name(type(error)) == self._kind

    def rebuilt(self) -> Exception:
        """With the first rank's traceback as a note."""
        error = self._unpickled() or self._assembled()
        error.add_note(self._origin)
        return error

    def _unpickled(self) -> Exception | None:
        with suppress(Exception):
            error = pickle.loads(self._whole)
            if self.is_like(error) and str(error) == self._message:
                return error
        return None

    def _assembled(self) -> Exception:
        """For a class that is local or has its own constructor. One unknown here gives way to its nearest base."""
        known = {_name(kind): kind for kind in _descendants(Exception)}
        for kind in (known[name] for name in self._ancestry if name in known):
            for arguments in (self._arguments, _pickled((self._message,))):
                with suppress(Exception):
                    error = kind.__new__(kind, *pickle.loads(arguments))
                    error.args = pickle.loads(arguments)
                    for name, content in self._attributes.items():
                        with suppress(Exception):
                            vars(error)[name] = pickle.loads(content)
                    if self._message in str(error):
                        return error
        return Exception(self._message) if self._kind == _name(Exception) else RankError(self._message)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _descendants(kind: type[Exception]) -> list[type[Exception]]:
    return [kind, *(each for child in kind.__subclasses__() for each in _descendants(child))]


def _pickled(value: Any) -> bytes:
    """Empty if it cannot be, which then fails to load."""
    with suppress(Exception):
        return pickle.dumps(value)
    return b""
