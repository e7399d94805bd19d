"""A folder of numbered checkpoints that one job at a time writes to."""

import contextlib
import fcntl
import os
import re
import sys
import time
from pathlib import Path
from typing import IO, Any

from ..core.errors import FormatError
from . import container

_NAME = re.compile(r"checkpoint-(\d+)\.safetensors")
_LOCK_PATIENCE_SECONDS = 3  # a job that was just killed may need a moment to let go


class CheckpointFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._lock: IO[str] | None = None
        self._last_sound: Path | None = None
        self._last_number = 0  # the highest that this job has seen or written

    def _files(self) -> list[tuple[int, Path]]:
        """Newest first."""
        matches = ((_NAME.fullmatch(file.name), file) for file in self.path.iterdir())
        return sorted(((int(match[1]), file) for match, file in matches if match), reverse=True)

    def claim(self) -> None:
        """Lock the folder. The system drops the lock when the process ends, however it ends."""
        if self.path.is_file():
            raise NotADirectoryError(f"checkpoint= takes a folder, and {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = open(self.path / ".lock", "a")  # noqa: SIM115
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
        if self._lock:
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)  # closing is not enough while a forked child lives
            self._lock.close()

    def newest(self) -> tuple[dict[str, Any], container.Tensors] | None:
        """The latest checkpoint that is sound, or `None` if there has never been one."""
        damage, files = [], self._files()
        self._last_number = files[0][0] if files else 0
        for _, file in files:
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
        earlier = self._files()
        if earlier and earlier[0][0] > self._last_number:  # on some file systems a lock holds for one node only
            raise self._in_use()
        for leftover in self.path.glob(f".checkpoint-*{container.TEMPORARY_SUFFIX}"):
            leftover.unlink()
        path = self.path / f"checkpoint-{self._last_number + 1:06d}.safetensors"
        try:
            container.write(path, description, tensors)
        except OSError as error:
            error.add_note(f"distnet could not save to {self.path}; any earlier checkpoint there is intact")
            raise
        for _, file in earlier:
            if file != self._last_sound:
                file.unlink()
        self._last_sound, self._last_number = path, self._last_number + 1
