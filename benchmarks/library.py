"""An exported library against onnxruntime, TorchScript and `predict`, on one core: python -m benchmarks.library

Each figure is the least CPU time of several turns. The library is called from a native loop, as a solver calls it,
and through ctypes. The peers are called from Python, whose share of their time is shown by an empty model.
"""

import argparse
import ctypes
import os
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["DISTNET_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import onnxruntime
import torch
from torch.jit._freeze import freeze  # PyTorch 2.16 keeps TorchScript, but no public names for it
from torch.jit._trace import trace

import distnet as dn
from distnet.kernels.runtime.launch import Kernel
from distnet.kernels.runtime.tracing import Pointer, Value, call_entry, loop

from .workloads import WORKLOADS, Workload

_TURNS, _TURN_SECONDS, _NATIVE_CALLS = 60, 0.002, 300


@Kernel
def _native_loop(_task: Any, predict: Value, x: Pointer, y: Pointer) -> None:
    """A kernel's entry takes three words, as `predict(x, y, rows)` does."""
    for _ in loop(0, _NATIVE_CALLS):
        call_entry(predict, Pointer.at(x.address, np.dtype(np.int64)), y.address, 1)


def least_seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    least = dict.fromkeys(calls, np.inf)
    for _ in range(_TURNS):
        for name, call in calls.items():
            count, start = 0, time.thread_time()
            while (seconds := time.thread_time() - start) < _TURN_SECONDS:
                for _ in range(count + 1):  # the clock is slower than some of the calls
                    call()
                count += count + 1
            least[name] = min(least[name], seconds / count)
    return least


def models(workload: Workload) -> tuple[dn.Sequential, torch.nn.Module]:
    activations = {"tanh": (dn.Tanh, torch.nn.Tanh), "relu": (dn.ReLU, torch.nn.ReLU)}[workload.activation]
    ours, theirs = (
        [layer for sizes in workload.dense_sizes() for layer in (dense(*sizes), activation())][:-1]
        for dense, activation in zip((dn.Dense, torch.nn.Linear), activations, strict=True)
    )
    return dn.Sequential(*ours).initialize(0), torch.nn.Sequential(*theirs)


def peers(model: Any, module: torch.nn.Module, x: np.ndarray, folder: Path) -> dict[str, Callable[[], object]]:
    dn.export_onnx(model, folder / "model.onnx", x.shape[1:])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        script = freeze(trace(module.eval(), torch.from_numpy(x)))
    return {
        "onnxruntime": partial(session.run, None, {session.get_inputs()[0].name: x}),
        "TorchScript": partial(script.forward, torch.from_numpy(x)),
    }


def measure(workload: Workload, processor: str | None, rows: int, folder: Path) -> None:
    (model, module), start = models(workload), time.perf_counter()
    dn.export_library(model, folder, workload.input_shape, processor=processor)
    export_seconds = time.perf_counter() - start
    subprocess.run(["cc", "-shared", "timed.o", "-o", "timed.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(folder / "timed.so")
    library.timed_instructions.restype = ctypes.c_char_p
    print(f"exported in {export_seconds:.1f} s; runs {library.timed_instructions().decode()}")

    x = np.random.default_rng(0).standard_normal((rows, *workload.input_shape), np.float32)
    y = np.empty((rows, workload.widths[-1]), np.float32)
    predict = partial(library.timed_predict, ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data))
    predict(ctypes.c_int64(rows))
    np.testing.assert_allclose(y, model.output(x), atol=1e-4)

    address = ctypes.cast(library.timed_predict, ctypes.c_void_p).value
    own = {"library": _native_loop.bind(address, x, y), "library by ctypes": partial(predict, ctypes.c_int64(1))}
    empty = {f"{name}, empty": call for name, call in peers(dn.Identity(), torch.nn.Identity(), x[:1], folder).items()}
    one = least_seconds(own | peers(model, module, x[:1], folder) | empty)
    one["library"] /= _NATIVE_CALLS
    many = least_seconds({"library": partial(predict, ctypes.c_int64(rows)), "predict": partial(dn.predict, model, x)})
    for count, times in ((1, one), (rows, many)):
        for name, seconds in times.items():
            print(f"{count:>7,} rows  {name:<20} {seconds * 1e6:>10,.2f} µs  {seconds / times['library']:5.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    dense = [
        name for name, workload in WORKLOADS.items() if isinstance(workload, Workload) and not workload.convolutions
    ]
    parser.add_argument("workload", nargs="?", default="surrogate", choices=dense)
    parser.add_argument("--processor")
    parser.add_argument("--rows", type=int, default=20_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        measure(WORKLOADS[arguments.workload], arguments.processor, arguments.rows, Path(folder, "timed"))


if __name__ == "__main__":
    main()
