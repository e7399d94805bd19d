"""A folder of numbered checkpoints that one job at a time writes to."""

import contextlib
import fcntl
import os
import re
import sys
import time
import weakref
from enum import Enum, auto
from pathlib import Path
from typing import IO, Any

from ..core.errors import FormatError
from . import container

_NAME = re.compile(r"checkpoint-([0-9]{6}|[1-9][0-9]{6,})\.safetensors")
_LOCK_PATIENCE_SECONDS = 3  # a job that was just killed may need a moment to let go
_locks: weakref.WeakSet[IO[str]] = weakref.WeakSet()
# A child that outlived a killed job would keep the folder locked.
os.register_at_fork(after_in_child=lambda: [lock.close() for lock in _locks])


class _Origin(Enum):
    WRITTEN_HERE = auto()
    UNKNOWN = auto()  # it cannot be read, so it may be a damaged checkpoint
    COPIED = auto()  # a checkpoint that was written under another name
    OTHER = auto()  # a model, another program's file, or no file at all


def _origin(file: Path) -> _Origin:
    try:
        description = container.read_description(file) if file.is_file() else None
    except container.ForeignFileError:
        return _Origin.OTHER
    except FormatError, OSError:
        return _Origin.UNKNOWN
    if description is None or description.get("kind") == "model":
        return _Origin.OTHER
    return _Origin.WRITTEN_HERE if description.get("file", file.name) == file.name else _Origin.COPIED


class CheckpointFolder:
    """Users keep their own files here too, under any name. Only what proves to be a checkpoint is ever removed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self._lock: IO[str] | None = None
        self._last_sound: Path | None = None
        self._last_number = 0  # the highest that this job has seen or written

    def _files(self) -> list[tuple[int, Path, _Origin]]:
        """Those that may be checkpoints, newest first. Copies count only where they are all that is left."""
        matches = ((_NAME.fullmatch(file.name), file) for file in self.path.iterdir())
        named = sorted(((int(match[1]), file, _origin(file)) for match, file in matches if match), reverse=True)
        has_originals = any(origin is _Origin.WRITTEN_HERE for *_, origin in named)
        left_out = (_Origin.OTHER, _Origin.COPIED) if has_originals else (_Origin.OTHER,)
        return [(number, file, origin) for number, file, origin in named if origin not in left_out]

    def claim(self) -> None:
        """Lock the folder. The system drops the lock when the process ends, however it ends."""
        if self.path.is_file():
            raise NotADirectoryError(f"checkpoint= takes a folder, and {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = open(self.path / ".lock", "a")  # noqa: SIM115
        _locks.add(self._lock)
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while True:
            try:
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise self._in_use() from None
                time.sleep(0.05)
            except OSError as error:
                return print(
                    f"distnet: {self.path} cannot be locked ({error}); let no other job use it", file=sys.stderr
                )

    def _in_use(self) -> RuntimeError:
        return RuntimeError(
            f"another running job is using the checkpoint folder {self.path}; "
            "wait for it to end, or give this job its own folder"
        )

    def release(self) -> None:
        if self._lock and not self._lock.closed:
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)  # closing is not enough while a forked child lives
            self._lock.close()

    def newest(self) -> tuple[dict[str, Any], container.Tensors] | None:
        """The latest checkpoint that is sound, or `None` if there has never been one."""
        damage, names, files = [], set(self.path.iterdir()), self._files()
        self._last_number = files[0][0] if files else 0
        if not files and names != set(self.path.iterdir()):
            return self.newest()  # a running job has replaced those that were listed
        for _, file, _ in files:
            try:
                content = container.read(file)
            except FileNotFoundError:
                if files == self._files():
                    raise
                return self.newest()  # a running job has replaced it
            except container.NewerFormatError:
                raise
            except FormatError as error:
                damage.append(str(error))
                continue
            for complaint in damage:
                print(f"distnet: {complaint}; using the checkpoint before it, {file.name}", file=sys.stderr)
            self._last_sound = file
            return content
        if damage:
            raise FormatError(
                f"no checkpoint in {self.path} can be read: {'; '.join(damage)}. Remove them to start afresh"
            )
        return None

    def write(self, description: dict[str, Any], tensors: container.Tensors) -> None:
        """Add a checkpoint, and only then remove all but it and the last sound one."""
        self.path.mkdir(parents=True, exist_ok=True)
        earlier = [(number, file) for number, file, origin in self._files() if origin is _Origin.WRITTEN_HERE]
        if earlier and earlier[0][0] > self._last_number:  # on some file systems a lock holds for one node only
            raise self._in_use()
        for file in self.path.iterdir():
            if (leftover := container.TEMPORARY_NAME.fullmatch(file.name)) and _NAME.fullmatch(leftover["target"]):
                file.unlink()
        number = self._last_number + 1
        while os.path.lexists(path := self.path / f"checkpoint-{number:06d}.safetensors"):
            number += 1
        try:
            container.write(path, description | {"file": path.name}, tensors)
        except OSError as error:
            error.add_note(f"distnet could not save to {self.path}; any earlier checkpoint there is intact")
            raise
        for _, file in earlier:
            if file != self._last_sound:
                file.unlink()
        self._last_sound, self._last_number = path, number
