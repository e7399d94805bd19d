"""Read Fashion-MNIST (Xiao, Rasul and Vollgraf at Zalando Research; MIT licence) from its four IDX files."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

_UNSIGNED_BYTES = b"\0\0\x08"
Pair = tuple[np.ndarray, np.ndarray]


def read_idx(path: Path, axes: int) -> np.ndarray:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # browsers unpack a download and keep its name
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged ({error}); fetch it again") from None
    start = 4 + 4 * axes
    if len(content) < start or content[:4] != _UNSIGNED_BYTES + bytes([axes]):
        raise ValueError(f"{path} is not an IDX file of bytes with {axes} axes")
    shape = np.frombuffer(content, ">u4", axes, 4).tolist()
    if len(content) - start != math.prod(shape):
        raise ValueError(f"{path} declares shape {shape}, but holds {len(content) - start} values; fetch it again")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _read(folder: Path, name: str, axes: int) -> np.ndarray:
    # Mirrors spell the name with a dash or a dot.
    paths = [folder / f"{name}{mark}idx{axes}-ubyte{ending}" for mark in "-." for ending in ("", ".gz")]
    found = [path for path in paths if path.is_file()]
    if not found:
        raise FileNotFoundError(
            f"{folder} has no {name}-idx{axes}-ubyte, gzipped or not; "
            "Debian's dataset-fashion-mnist puts the files in /usr/share/datasets/fashion-mnist"
        )
    return read_idx(found[0], axes)


def _pair(folder: Path, part: str) -> Pair:
    images, labels = _read(folder, f"{part}-images", 3), _read(folder, f"{part}-labels", 1)
    if len(images) != len(labels):
        raise ValueError(f"{folder} has {len(images)} {part} images, but {len(labels)} labels")
    return np.divide(images[..., None], 255, dtype=np.float32), labels.astype(np.int64)


def load(folder: str | Path) -> tuple[Pair, Pair]:
    """`(x, y)` for training and for the test. Images are `(rows, 28, 28, 1)`, float32 from 0 to 1."""
    return _pair(Path(folder), "train"), _pair(Path(folder), "t10k")
