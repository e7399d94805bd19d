"""A safetensors file with a description, a version and a checksum, which replaces its path atomically."""

import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..core.errors import FormatError

FORMAT_VERSION = 1
TEMPORARY_SUFFIX = ".partial"
_KEY = "distnet"  # one key, because safetensors writes several in no fixed order
Tensors = dict[str, np.ndarray]


class NewerFormatError(FormatError):
    """The file is sound, but a later distnet wrote it."""


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """On return the file is on disk. Until then the path holds what it held before."""
    path = Path(os.path.realpath(os.path.expanduser(path)))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a device or a pipe, which saving would replace; give the name of a file")
    if not (path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content):
        temporary = path.with_name(f".{path.name[:100]}.{secrets.token_hex(8)}{TEMPORARY_SUFFIX}")
        try:
            with open(temporary, "xb") as file:
                if path.is_file():
                    os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _checksum(description: dict[str, Any], tensors: Tensors) -> str:
    outline = [[name, tensors[name].dtype.name, tensors[name].shape] for name in sorted(tensors)]
    digest = hashlib.sha256(json.dumps([description, outline]).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(path: str | os.PathLike[str], description: dict[str, Any], tensors: Tensors) -> None:
    tensors = {name: np.require(array, array.dtype.newbyteorder("<"), "C") for name, array in tensors.items()}
    description = json.loads(json.dumps({"format_version": FORMAT_VERSION, **description}))
    metadata = {_KEY: json.dumps({**description, "sha256": _checksum(description, tensors)})}
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Tensors]:
    with open(path, "rb"):  # a missing or forbidden file is an ordinary OSError, not damage
        pass
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if (text := (file.metadata() or {}).get(_KEY)) is None:
                raise FormatError(f"{path} is a safetensors file, but distnet did not write it")
            description = json.loads(text)
            version, checksum = description["format_version"], description.pop("sha256", None)
            if version > FORMAT_VERSION:
                raise NewerFormatError(
                    f"{path} has format version {version}, and this distnet reads up to {FORMAT_VERSION}; upgrade it"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        is_intact = checksum == _checksum(description, tensors)
    except FormatError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(f"{path} is truncated, damaged or not a distnet file: {error}") from None
    if not is_intact:
        raise FormatError(f"{path} is damaged or was altered: its checksum does not match")
    return description, tensors
