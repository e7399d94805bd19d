"""The scientific examples at a small size on two ranks, and the physics that they are judged by."""

import argparse
import re
import runpy

import numpy as np
import pytest
from matplotlib.image import imread
from support.launching import ROOT, run


def example(name, folder, arguments):
    output = run(ROOT / "examples" / f"{name}.py", 2, folder, *arguments.split()).output
    assert imread(folder / f"{name}.png").std() > 0.05
    return output


def figures(output, pattern):
    """Of the one line that matches, where # stands for a number."""
    [found] = re.finditer(pattern.replace("#", r"([\d.e+-]+)"), output)
    return [float(number) for number in found.groups()]


def contents(name):
    return argparse.Namespace(**runpy.run_path(ROOT / "examples" / f"{name}.py"))


def test_the_exact_solution_satisfies_burgers_equation_and_its_boundary():
    burgers, (x, t) = contents("burgers"), np.meshgrid(np.r_[-0.9, -0.3, 0.002, 0.01, 0.6], np.r_[0.1, 0.5, 0.99])
    u, step = burgers.exact, 1e-6
    u_t, u_x = (u(x, t + step) - u(x, t - step)) / (2 * step), (u(x + step, t) - u(x - step, t)) / (2 * step)
    u_xx = (u(x + step, t) - 2 * u(x, t) + u(x - step, t)) / step**2
    np.testing.assert_allclose(u_t + u(x, t) * u_x, 0.01 / np.pi * u_xx, atol=1e-3)
    np.testing.assert_allclose(u(x, 0 * t), -np.sin(np.pi * x), atol=1e-12)
    np.testing.assert_allclose(u(np.sign(x), t), 0, atol=1e-12)


def test_the_network_solves_burgers_equation(tmp_path):
    output = example("burgers", tmp_path, "--viscosity 0.05 --points 500 --layers 3 --rounds 2 --steps 300")
    assert figures(output, "round 2: relative L2 error #")[0] < 0.02


def test_two_phase_fields_are_the_same_on_a_finer_grid():
    coarse, fine = (contents("darcy").two_phase_fields(20, grid, seed=3) for grid in (15, 45))
    assert np.array_equal(coarse, fine[:, 1::3, 1::3])
    assert set(np.unique(fine)) == {3, 12} and fine.mean() == pytest.approx(7.5, abs=0.5)


def test_the_fourier_operator_learns_darcy_flow_and_serves_a_finer_grid(tmp_path):
    output = example("fourier_operator", tmp_path, "--samples 200 --grid 16 --epochs 10 --width 8 --modes 4 --layers 2")
    error, baseline = figures(output, "relative L2 error # on new fields; the mean solution has #")
    assert error < baseline / 3
    assert figures(output, "on 32 x 32 cells, the same weights have #")[0] < baseline / 3


def test_true_and_learned_forces_are_the_gradients_of_their_energies():
    module, random = contents("force_field"), np.random.default_rng(0)
    positions, move = random.normal(module.LATTICE, 0.1, (1, 12, 3)), random.normal(0, 2e-3, (1, 12, 3))
    for field in (module.gupta, module.ForceField(0).initialize(0)):
        energies, forces = field(np.concatenate([positions - move, positions, positions + move]))
        assert (energies[0] - energies[2]) / 2 == pytest.approx((forces[1] * move).sum(), rel=0.01)


def test_dynamics_with_the_trained_force_field_conserve_energy(tmp_path):
    output = example("force_field", tmp_path, "--runs 10 --epochs 15 --steps 500")
    error, spread = figures(output, "force error # eV/Å; force spread #")
    assert error < spread / 5
    total, potential = figures(output, "total energy stays within # eV; potential energy ranges over #")
    assert total < potential / 100


def test_training_through_the_rollout_beats_one_step_and_persistence(tmp_path):
    output = example("forecast", tmp_path, "--steps 200 --epochs 4")
    rollout, one_step, persistence = (
        figures(output, f"{name}: .* # at 4 days")[0] for name in ("rollout", "one step", "persistence")
    )
    assert rollout < 0.95 * one_step and one_step < 0.6 * persistence
