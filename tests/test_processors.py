"""Kernels compiled for another processor, and the cache that processes share them through."""

import os
import subprocess
import sys
from pathlib import Path

AVX2 = {"DISTNET_CPU_NAME": "haswell", "DISTNET_CPU_FEATURES": "+avx,+avx2,+fma"}
TANH = """
import sys, numpy as np, distnet as dn
x = np.linspace(-3, 3, 100)
assert np.allclose(dn.Tanh().output(x), np.tanh(x))
print("compiled" if "distnet.kernels.runtime.compiler" in sys.modules else "cached")
"""
BFLOAT16 = """
import numpy as np, distnet as dn
from distnet.kernels.runtime import processor
assert processor.INSTRUCTIONS == "AVX2"
x, outputs = np.random.default_rng(0).random((20, 5)), []
for precision in ("bfloat16", None):
    model = dn.Dense(5, 5).initialize(0)
    dn.fit(dn.Cost(model, dn.MSE()), x, x, optimizer=dn.SGD(), batch_size=8, epochs=1, precision=precision)
    outputs.append(model.output(x))
assert np.array_equal(*outputs)
"""
# Each kernel's tracing ends only once the other's has begun, and it prints its number.
RENDEZVOUS = """
import time, numpy as np
from distnet.kernels.runtime.cache import folder
from distnet.kernels.runtime.arguments import Fixed
from distnet.kernels.runtime.launch import Kernel
from distnet.kernels.runtime.tape import Tape, launch
from distnet.kernels.runtime.workspace import Workspace

@Kernel
def add(task, number, x):
    print(number)
    (folder() / str(number)).touch()
    while not (folder() / str(3 - number)).exists():
        time.sleep(0.01)
    x[0] += number

tape, x = Tape(Workspace()), np.zeros(1)
with tape.recording(run=False):
    launch(add, Fixed(1), x)
    launch(add, Fixed(2), x)
tape.replay()
assert x[0] == 3
"""


def python(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *arguments], env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def output_of(process):
    try:
        output = process.communicate(timeout=240)[0].decode()
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output.strip()


def together(cache, *processors):
    processes = [python("-c", TANH, DISTNET_CACHE=str(cache), **processor) for processor in processors]
    return [output_of(process) for process in processes]


def test_kernels_pass_on_avx2_alone():
    files = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_shortcuts.py")]
    assert " passed" in output_of(python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, **AVX2))


def test_bfloat16_trains_in_float32_and_says_so_on_avx2():
    assert output_of(python("-c", BFLOAT16, **AVX2)).count("no bfloat16 products, so training is in float32") == 1


def test_processes_on_different_processors_share_a_cold_cache_and_mend_a_damaged_one(tmp_path):
    cache = tmp_path / "new" / "cache"
    assert "compiled" in together(cache, {}, {}, {}, AVX2)
    assert together(cache, {}, AVX2) == ["cached", "cached"]
    for index, file in enumerate(sorted(cache.glob("*.o"))):
        code = file.read_bytes()
        file.write_bytes([code[: len(code) // 2], code[:99] + bytes([code[99] ^ 1]) + code[100:], b""][index % 3])
    assert "compiled" in together(cache, {}, {}, AVX2)
    assert together(cache, {}, AVX2) == ["cached", "cached"]


def test_a_process_compiles_other_kernels_while_it_waits_for_one(tmp_path):
    first, second = (python("-c", RENDEZVOUS, DISTNET_CACHE=str(tmp_path)) for _ in range(2))
    assert sorted(map(output_of, (first, second))) == ["1", "2"]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()  # even root, whom permissions do not stop, cannot make a folder in a file
    assert together(tmp_path / "file" / "cache", {}, {}) == ["compiled", "compiled"]
