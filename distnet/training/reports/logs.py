"""Callbacks that write each validation's figures to a file that other programs follow."""

import itertools
import json
import math
import os
import time
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import FormatError
from ...core.extras import import_extra
from ...formats.container import write_atomically
from ..callbacks import Callback
from ..state import State

Records = dict[int, bytes]  # by step


class _Log(Callback):
    """A killed run logs steps past its last checkpoint, so each start brings the log in line with the history."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = self._file = Path(path).expanduser()

    def on_start(self, state: State) -> None:
        found, validations = self._read(), state.history.validations
        if found and state.step == 0:
            self._set_aside()
        # What precedes this run's own records came from earlier calls of `fit` with the same optimizer.
        first_own_step = validations[0]["step"] if validations else state.step + (not state.resumed)
        records = [record for step, record in found.items() if step < first_own_step]
        self._begin(b"".join([*records, *(self._encode(row, found.get(row["step"])) for row in validations)]))

    def on_validation(self, state: State) -> None:
        with self._file.open("ab") as file:
            file.write(self._encode(state.history.validations[-1] | state.metrics, None))

    def _turn(self, state: State) -> int:
        return 2

    def _read(self) -> Records:
        raise NotImplementedError

    def _encode(self, row: dict[str, Any], earlier: bytes | None) -> bytes:
        raise NotImplementedError

    def _set_aside(self) -> None:
        """Keep another run's records, out of this one's way."""
        raise NotImplementedError

    def _begin(self, records: bytes) -> None:
        raise NotImplementedError


def _unused(folder: Path, stem: str) -> Path:
    return next(path for number in itertools.count(1) if not (path := folder / f"{stem}{number}").exists())


def _strict_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JSONLines(_Log):
    """Write one JSON object to `path` for each validation: `epoch`, `step` and every figure."""

    def _read(self) -> Records:
        if not self.path.exists():
            return {}
        if not self.path.is_file():
            raise ValueError(f"{self.path} is a folder or a device; JSONLines needs the name of a file")
        *lines, unfinished = self.path.read_bytes().split(b"\n")
        try:
            if not b'{"epoch": '.startswith(unfinished[:10].rstrip(b"\0")):
                raise ValueError(unfinished)
            return {int(json.loads(line)["step"]): line + b"\n" for line in lines if line.strip()}
        except ValueError, TypeError, KeyError:
            raise FormatError(f"{self.path} holds something other than a distnet log; give another path") from None

    def _encode(self, row: dict[str, Any], earlier: bytes | None) -> bytes:
        return json.dumps({name: _strict_json(value) for name, value in row.items()}).encode() + b"\n"

    def _set_aside(self) -> None:
        self.path.rename(_unused(self.path.parent, f"{self.path.name}."))

    def _begin(self, records: bytes) -> None:
        write_atomically(self.path, records)


def _tensorboard(module: str) -> Any:
    return import_extra(f"tensorboard.{module}", "tensorboard", "dn.TensorBoard")


def _framed(event: Any) -> bytes:
    _tensorboard("summary.writer.record_writer").RecordWriter(buffer := BytesIO()).write(event.SerializeToString())
    return buffer.getvalue()


class TensorBoard(_Log):
    """Write each validation's single-number figures, by step, as TensorBoard events in the folder `path`."""

    def _files(self) -> list[Path]:
        return sorted(self.path.glob("events.out.tfevents.*.distnet"))

    def _read(self) -> Records:
        loader = _tensorboard("backend.event_processing.event_file_loader").LegacyEventFileLoader
        events = (event for file in self._files() for event in loader(str(file)).Load())
        return {event.step: _framed(event) for event in events if event.HasField("summary")}

    def _encode(self, row: dict[str, Any], earlier: bytes | None) -> bytes:
        if earlier:  # it has the time at which the step was really taken
            return earlier
        event = _tensorboard("compat.proto.event_pb2").Event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float | np.number):
                event.summary.value.add(tag=name, simple_value=value)
        return _framed(event)

    def _set_aside(self) -> None:
        files = self._files()
        write_atomically(_unused(self.path, "earlier-") / files[-1].name, b"".join(map(Path.read_bytes, files)))

    def _begin(self, records: bytes) -> None:
        """In a new file, since a running TensorBoard never reads a file's start again."""
        proto, superseded, now = _tensorboard("compat.proto.event_pb2"), self._files(), time.time()
        version = proto.Event(wall_time=now, file_version="brain.Event:2")
        restart = proto.Event(wall_time=now, session_log=proto.SessionLog(status=proto.SessionLog.START))
        self._file = self.path / f"events.out.tfevents.{now:.6f}.distnet"
        with_header = _framed(version) + _framed(restart) + records
        # TensorBoard would read any name with "tfevents" in it, a temporary one too.
        write_atomically(staged := self.path / ".events", with_header)
        staged.replace(self._file)
        for file in superseded:
            # A running TensorBoard stops for good if the file that it is reading goes, so that one is only emptied.
            os.truncate(file, 0) if file.stat().st_size else file.unlink()
