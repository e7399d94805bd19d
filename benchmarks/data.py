"""The memory that data takes, and the speed of each source. Writes up to 6 GB of temporary files. Linux only."""

import argparse
import mmap
import os
import resource
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import distnet as dn

from .contenders.with_distnet import build
from .memory import held
from .ranks import on_ranks
from .running import print_table
from .workloads import STANDARD, Workload

MLP, CAP = STANDARD["mlp"], 400e6
LARGE_ROWS, CHUNK_ROWS = 640_000, 256  # 2 GB of the mlp's rows


def speed(workload: Workload, x: Any, y: np.ndarray, epochs: int = 1, batch_size: int | None = None) -> float:
    cost, start = build(workload), time.perf_counter()
    dn.fit(cost, x, y, optimizer=dn.Adam(), batch_size=batch_size or workload.batch, epochs=epochs, progress=False)
    return epochs * len(y) / (time.perf_counter() - start)


def write(kind: str, path: Path, rows: np.ndarray, repeats: int = 1) -> None:
    shape, chunks = (repeats * len(rows), *rows.shape[1:]), (CHUNK_ROWS * 784 // rows[0].size, *rows.shape[1:])
    if kind == "Zarr":
        import zarr

        store = zarr.create_array(path, shape=shape, chunks=chunks, dtype=rows.dtype)
    elif "HDF5" in kind:
        import h5py

        layout = {"chunks": chunks, "compression": "lzf"} if kind == "chunked HDF5" else {}
        store = h5py.File(path, "w").create_dataset("x", shape, rows.dtype, **layout)
    else:
        store = np.lib.format.open_memmap(path, "w+", rows.dtype, shape)
    for start in range(0, shape[0], len(rows)):
        store[start : start + len(rows)] = rows


def opened(kind: str, path: Any) -> Any:
    if kind == "Zarr":
        import zarr

        return zarr.open_array(path, mode="r")
    if "HDF5" in kind:
        import h5py

        return h5py.File(path)["x"]
    array = np.load(path, mmap_mode="r")
    return dn.Concatenated(np.array_split(array, 8)) if kind == "8 memory maps" else array


def pixels(rows: int) -> np.ndarray:
    """Half of them blank, so that they compress about as images do."""
    return np.random.default_rng(0).integers(-255, 256, (rows, 784)).clip(0).astype(np.float32) / 255


def _shared_copies() -> list[float]:
    speed(MLP, pixels(2048), np.zeros(2048, np.uint8), batch_size=2048)
    dn.world().barrier()
    before, peak_before = held("Pss"), held("VmHWM")
    x, y = dn.shared(lambda: (np.ones((LARGE_ROWS, 784), np.float32), np.zeros(LARGE_ROWS, np.uint8)))
    peak = held("VmHWM") - peak_before
    speed(MLP, x, y, batch_size=2048)
    return (dn.world().sum(np.array([held("Pss") - before, peak, held("Pss")])) / x.nbytes).tolist()


def shared(_folder: Path) -> None:
    titles = ["added by the data", "added at the peak of loading", "with the 8 interpreters and models"]
    copies = on_ranks(_shared_copies, ranks=8)
    print_table([["8 ranks, 2 GB", "copies"], *([title, f"{n:.2f}"] for title, n in zip(titles, copies, strict=True))])


def _evict(path: str, array: Any) -> None:
    """Stands in for a control group, but is harsher: near the cap it drops all of the file's pages."""
    with open(path, "rb") as file:
        while True:
            if int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE > 0.8 * CAP:
                array.base.madvise(mmap.MADV_DONTNEED)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            time.sleep(0.005)


def _under_cap(kind: str, path: str) -> list[float]:
    resource.setrlimit(resource.RLIMIT_DATA, (int(CAP), int(CAP)))
    x = opened(kind, path)
    if kind == "memory map":
        threading.Thread(target=_evict, args=(path, x), daemon=True).start()
    return [speed(MLP, x, np.zeros(LARGE_ROWS, np.uint8)), held("VmHWM")]


def cap(folder: Path, kinds: tuple[str, ...] = ("memory map", "chunked HDF5", "Zarr")) -> None:
    speed(MLP, pixels(256), np.zeros(256, np.uint8))  # so that no kernel is compiled under the cap
    rows = [["2 GB from disk, under a cap of 400 MB", "peak resident MB", "thousand samples a second"]]
    for kind in kinds:
        write(kind, path := folder / kind, pixels(LARGE_ROWS // 50), 50)
        os.sync()
        for name in path.rglob("*") if path.is_dir() else [path]:
            os.posix_fadvise(descriptor := os.open(name, os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)
        rate, peak = on_ranks(_under_cap, kind, path)
        rows.append([kind, f"{peak / 1e6:.0f}", f"{rate / 1000:.0f}"])
    print_table(rows)


KINDS = ("memory map", "8 memory maps", "HDF5", "chunked HDF5", "Zarr")


def _speed_over_memory(name: str, folder: str) -> list[float]:
    workload = STANDARD[name]
    y = workload.data()[1]
    sources = [np.load(f"{folder}/{KINDS[0]}"), *(opened(kind, f"{folder}/{kind}") for kind in KINDS)]
    turns = np.array([[speed(workload, x, y, epochs=2) for x in sources] for _ in range(4)])[1:]
    return np.median(turns[:, 1:] / turns[:, :1], 0).tolist()


def sources(folder: Path) -> None:
    columns = {}
    for name in ("mlp", "surrogate"):
        (folder / name).mkdir()
        for kind in KINDS:
            write(kind, folder / name / kind, pixels(MLP.rows) if name == "mlp" else STANDARD[name].data()[0])
        columns[name] = on_ranks(_speed_over_memory, name, folder / name, ranks=2)
    shares = ([f"{share:.0%}" for share in row] for row in zip(*columns.values(), strict=True))
    print_table(
        [["2 ranks, over the speed in memory", *columns], *([k, *row] for k, row in zip(KINDS, shares, strict=True))]
    )


def _epoch(rows: int) -> list[float]:
    workload, random = STANDARD["surrogate"], np.random.default_rng(0)
    x, y = random.random((rows, 16), np.float32), random.random((rows, 4), np.float32)
    speed(workload, x[:1000], y[:1000])
    before = held("VmHWM")
    return [rows / median(speed(workload, x, y) for _ in range(3 if rows < 2e6 else 1)), held("VmHWM") - before]


def growth(_folder: Path) -> None:
    results = {rows: on_ranks(_epoch, rows) for rows in (100_000, 1_000_000, 10_000_000)}
    lines = ([f"{rows:,}", f"{seconds:.2f}", f"{added / 1e6:.1f}"] for rows, (seconds, added) in results.items())
    print_table([["rows", "seconds an epoch", "MB that fit adds"], *lines])


PARTS: dict[str, Callable[[Path], None]] = {part.__name__: part for part in (shared, cap, sources, growth)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[part](Path(temporary))
