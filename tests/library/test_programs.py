"""Exported libraries in C and Fortran programs, on several processors. It needs an x86 machine."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.launching import ROOT, run
from support.libraries import OWN_PROCESSOR, command

import distnet as dn

HERE = Path(__file__).parent
STRICT = "-O2", "-Wall", "-Wextra", "-Werror"
X = np.random.default_rng(0).standard_normal((230, 16), np.float32)


class Guarded(dn.ParametricFunction):
    """The branch that it does not choose raises floating-point exceptions."""

    def compute(self, x):
        return np.where(x > 0, np.sqrt(x) / np.maximum(x, 0), np.floor(x))


MODELS = {
    "first": dn.Sequential(dn.Dense(16, 150), dn.ReLU(), dn.Dense(150, 90), dn.Tanh(), dn.Dense(90, 3)).initialize(0),
    "second": Guarded(),
}


def build(folder, processor, *compiler):
    for name, model in MODELS.items():
        dn.export_library(model, folder / name, (16,), processor=processor)
    X.tofile(folder / "x.bin")
    command(folder, *compiler, *STRICT, "-I.", HERE / "threads.c", "first/first.o", "second/second.o", "-lm")
    return folder


def assert_runs(folder, instructions, *emulator, **variables):
    for name in MODELS:
        (folder / f"{name}.bin").unlink(missing_ok=True)
    assert command(folder, *emulator, "./a.out", env=os.environ | variables).stdout.strip() == instructions
    for name, model in MODELS.items():
        found = np.fromfile(folder / f"{name}.bin", np.float32)
        np.testing.assert_allclose(found, model.output(X).ravel(), rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    return build(tmp_path_factory.mktemp("portable"), None, "gcc")


@pytest.mark.parametrize(
    ("cpu", "instructions"),
    [("qemu64", "sse2"), ("SandyBridge", "sse2"), ("Haswell,-xsave", "sse2"), ("Haswell", "avx2")],
)
def test_the_default_runs_on_older_processors(portable, cpu, instructions):
    assert_runs(portable, instructions, "qemu-x86_64", "-cpu", cpu)


def test_many_threads_with_small_stacks_call_two_models(portable, tmp_path):
    folder = shutil.copytree(portable, tmp_path / "threads")
    command(folder, "gcc", "-fopenmp", *STRICT, "-I.", HERE / "threads.c", "first/first.o", "second/second.o", "-lm")
    assert_runs(folder, OWN_PROCESSOR, OMP_NUM_THREADS="300", OMP_STACKSIZE="32K", OMP_WAIT_POLICY="passive")


def test_the_object_shows_only_its_own_names_and_neither_allocates_nor_starts_threads(portable):
    defined, needed = (
        {line.split()[-1] for line in command(portable, "nm", "-g", flag, "first/first.o").stdout.splitlines()}
        for flag in ("--defined-only", "--undefined-only")
    )
    endings = "predict", "predict_in", "predict_fortran", "message", "instructions"
    assert defined == {f"first_{ending}" for ending in endings}
    assert needed <= {"abort", "write", "strlen", "pthread_self", "sched_yield", "memcpy", "memset"}


def test_each_export_of_a_model_gives_the_same_files(portable, tmp_path):
    dn.export_library(MODELS["second"], tmp_path / "second", (16,))
    for name in ("second.o", "second.h", "second.f90"):
        assert (tmp_path / "second" / name).read_bytes() == (portable / "second" / name).read_bytes()


def test_a_processor_without_the_chosen_instructions_gets_a_status(tmp_path):
    result = command(build(tmp_path, "avx512", "gcc"), "qemu-x86_64", "-cpu", "Haswell", "./a.out", check=False)
    assert (result.returncode, result.stdout) == (2, "first: the library has no code for this processor\n")


def test_arm_runs_with_vectors(tmp_path):
    build(tmp_path, "aarch64", "aarch64-linux-gnu-gcc", "-static")
    assert_runs(tmp_path, "aarch64", "qemu-aarch64")
    code = command(tmp_path, "aarch64-linux-gnu-objdump", "-d", "first/first.o").stdout
    assert sum("fmla" in line and ".4s" in line for line in code.splitlines()) >= 24  # a tile's registers


class Scaled(dn.ParametricFunction):
    def __init__(self):
        self.table, self.head = dn.Embedding(5, 6), dn.Dense(6, 2)

    def compute(self, ids, x):
        return self.head(self.table(ids) * np.tanh(x).reshape(len(x), 6))


def test_fortran_gets_gradients_statuses_and_an_end_without_a_status(tmp_path):
    model, settings = Scaled().initialize(0).astype(np.float64), {"input_dtype": ["int32", None], "gradient": True}
    # The library shares its name with an argument.
    dn.export_library(model, tmp_path / "rows", [(), (2, 3)], processor=OWN_PROCESSOR, **settings)
    command(
        tmp_path, "gfortran", "-std=f2018", "-fopenmp", *STRICT, "rows/rows.f90", HERE / "adjoint.f90", "rows/rows.o"
    )
    result = command(tmp_path, "./a.out", check=False, env=os.environ | {"OMP_NUM_THREADS": "4"})
    *numbers, status = map(float, result.stdout.split())
    x = np.arange(1, 41) % 5, np.sin(np.arange(1.0, 241)).reshape(40, 2, 3)
    expected = model.output(x), model.gradients(x, np.ones((40, 2)))[0][1]
    np.testing.assert_allclose(numbers, np.concatenate([each.ravel() for each in expected]), atol=1e-13)
    assert status == 3
    assert result.returncode != 0
    assert "from 0 to 4" in result.stderr


def test_the_example_trains_on_two_ranks_and_solves_in_fortran(tmp_path):
    output = run(ROOT / "examples" / "closure.py", 2, tmp_path, "--epochs", 20).output
    assert float(output.partition("relative error ")[2].partition("%")[0]) < 2
    solver = ROOT / "examples" / "closure_solver.f90"
    command(tmp_path, "mpif90.openmpi", *STRICT, "flux/flux.f90", solver, "flux/flux.o", "-o", "solver")
    temperatures = []
    for ranks in (2, 3):
        command(tmp_path, "mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", ranks, "./solver")
        temperatures.append(np.loadtxt(tmp_path / "temperature.txt"))
    conductivity = dn.load(tmp_path / "conductivity.safetensors")
    t = 0.6 + 0.5 * np.sin(2 * np.pi * (np.arange(64) + 0.5) / 64)
    for _ in range(1000):
        mean, slope = (np.roll(t, -1) + t) / 2, (np.roll(t, -1) - t) * 64
        q = -conductivity.output(np.stack([mean, slope], 1))[:, 0] * slope
        t -= 0.2 / 64 * (q - np.roll(q, 1))
    assert np.ptp(t) < 0.6
    np.testing.assert_allclose(temperatures, [t, t], atol=1e-5)
