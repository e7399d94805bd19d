"""A safetensors file with a description, a version and a checksum, which replaces its path atomically."""

import errno
import hashlib
import itertools
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ..core.errors import FormatError

FORMAT_VERSION = 2
TEMPORARY_NAME = re.compile(r"\.(?P<target>.+)\.[0-9a-f]{16}\.partial")
_KEY = "distnet"
_PIECE_BYTES, _MOST_HEADER_BYTES = 1 << 20, 100_000_000  # safetensors reads no longer header
_TYPE_CODES = {"bool": "BOOL", "complex64": "C64"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind, sizes in (("float", (16, 32, 64)), ("int", (8, 16, 32, 64)), ("uint", (8, 16, 32, 64)))
    for bits in sizes
}
_DISK_FAILURES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)
Tensors = dict[str, np.ndarray]


class NewerFormatError(FormatError):
    """The file is sound, but a later distnet wrote it."""


class ForeignFileError(FormatError):
    """The file is sound, but another program wrote it."""


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """On return the file is on disk. Until then the path holds what it held before."""
    _replace(path, lambda: [content])


def _replace(path: str | os.PathLike[str], pieces: Callable[[], Iterable[bytes]]) -> None:
    path = Path(os.path.realpath(os.path.expanduser(path)))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a device or a pipe, which saving would replace; give the name of a file")
    if not (path.is_file() and _holds(path, pieces())):
        temporary = path.with_name(f".{path.name[:100]}.{secrets.token_hex(8)}.partial")
        try:
            with open(temporary, "xb") as file:
                if path.is_file():
                    os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
                file.writelines(pieces())
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    _flush_folder(path.parent)


def _holds(path: Path, pieces: Iterable[bytes]) -> bool:
    with open(path, "rb") as file:
        return all(file.read(len(piece)) == piece for piece in pieces) and not file.read(1)


def _flush_folder(path: Path) -> None:
    """Some file systems, such as CIFS, have no such call, and say so with all manner of codes."""
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno in _DISK_FAILURES:
            raise


def _stored_bytes(array: np.ndarray) -> Iterator[bytes]:
    """Little-endian and in C order, a piece at a time, so that no array is ever copied whole."""
    options: Any = {"op_dtypes": [array.dtype.newbyteorder("<")], "buffersize": _PIECE_BYTES // array.itemsize}
    pieces: Any = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], order="C", **options)
    return (piece.tobytes() for piece in pieces)


def _checksum(description: dict[str, Any], tensors: Tensors) -> str:
    outline = [[name, tensors[name].dtype.name, tensors[name].shape] for name in sorted(tensors)]
    digest = hashlib.sha256(json.dumps([description, outline]).encode())
    for name in sorted(tensors):
        for piece in _stored_bytes(tensors[name]):
            digest.update(piece)
    return digest.hexdigest()


def _header(description: dict[str, Any], tensors: Tensors) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {_KEY: json.dumps(description)}}
    offset = 0
    for name, array in tensors.items():
        if name in entries or array.dtype.name not in _TYPE_CODES:
            raise ValueError(f"a safetensors file cannot hold an array of {array.dtype} called {name!r}")
        span = offset, (offset := offset + array.nbytes)
        entries[name] = {"dtype": _TYPE_CODES[array.dtype.name], "shape": array.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER_BYTES:
        raise ValueError("a safetensors file holds at most 100 MB of JSON; keep large values in state.snapshots")
    return len(text).to_bytes(8, "little") + text


def _json_value(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"a file cannot hold the setting {value!r}; use numbers, text and lists")
    return value.tolist()


def as_stored(description: dict[str, Any]) -> dict[str, Any]:
    """What reading it back would give."""
    return json.loads(json.dumps(description, default=_json_value))


def write(path: str | os.PathLike[str], description: dict[str, Any], tensors: Tensors) -> None:
    """The library's own writers hold the whole file in memory, or hide why a write failed."""
    tensors = {name: np.asarray(array) for name, array in tensors.items()}
    tensors = dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))  # so that each is aligned
    description = as_stored({"format_version": FORMAT_VERSION, **description})
    _header({}, tensors)  # refuses arrays that have no bytes to sum
    header = _header(description | {"sha256": _checksum(description, tensors)}, tensors)
    _replace(path, lambda: itertools.chain([header], *map(_stored_bytes, tensors.values())))


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    with open(path, "rb"):  # a missing or forbidden file is an ordinary OSError, not damage
        pass
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if (text := (file.metadata() or {}).get(_KEY)) is None:
                raise ForeignFileError(f"{path} is a safetensors file, but distnet did not write it")
            description = json.loads(text)
            if (version := description["format_version"]) > FORMAT_VERSION:
                raise NewerFormatError(
                    f"{path} has format version {version}, and this distnet reads up to {FORMAT_VERSION}; upgrade it"
                )
            yield description, file
    except FormatError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(f"{path} is truncated, damaged or not a distnet file: {error}") from None


def read_description(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Without the tensors, and so without testing the checksum."""
    with _opened(path) as (description, _):
        return description


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Tensors]:
    with _opened(path) as (description, file):
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if description.pop("sha256", None) != _checksum(description, tensors):
            raise FormatError(f"{path} is damaged or was altered: its checksum does not match")
    return description, tensors
