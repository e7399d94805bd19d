"""Steady flow through porous rock: -div(k grad u) = 1 in the unit square, with u = 0 on its edge."""

import numpy as np


def random_fields(count: int, grid: int) -> np.ndarray:
    """Smooth noise with a standard deviation of about 1."""
    waves = np.cos(np.pi * np.outer(np.arange(grid) + 0.5, np.arange(5)) / grid)
    return waves @ np.random.default_rng(0).normal(0, 1 / 3, (count, 5, 5)) @ waves.T


def two_phase_fields(count: int, grid: int, seed: int) -> np.ndarray:
    """As in Li et al. (2021): 12 where a draw from N(0, (9 - Δ)⁻²) is positive, and 3 elsewhere.

    A seed gives the same fields on every grid.
    """
    frequencies = np.pi * np.arange(128)
    waves = np.cos(np.outer((np.arange(grid) + 0.5) / grid, frequencies)) * np.where(frequencies, np.sqrt(2), 1)
    amplitudes = 1 / (9 + np.add.outer(frequencies**2, frequencies**2))
    amplitudes[0, 0] = 0
    random = np.random.default_rng(seed)
    return np.array([np.where(waves @ random.normal(0, amplitudes) @ waves.T > 0, 12.0, 3.0) for _ in range(count)])


def solve(k: np.ndarray) -> np.ndarray:
    """Finite volumes. Each row of cells touches only its neighbours, so rows are eliminated one after another."""
    grid, cells = len(k), np.arange(len(k))
    resistance = np.pad(0.5 / k, 1)  # of half a cell; the edge has none
    down, across = 1 / (resistance[1:] + resistance[:-1])[:, 1:-1], 1 / (resistance[:, 1:] + resistance[:, :-1])[1:-1]
    matrices, u = np.zeros((grid, grid, grid)), np.full((grid, grid), 1 / grid**2)
    matrices[:, cells, cells] = down[1:] + down[:-1] + across[:, 1:] + across[:, :-1]
    matrices[:, cells[1:], cells[:-1]] = matrices[:, cells[:-1], cells[1:]] = -across[:, 1:-1]
    for row in range(grid):
        if row:
            matrices[row] -= down[row, :, None] * matrices[row - 1] * down[row]
            u[row] += down[row] * u[row - 1]
        matrices[row] = np.linalg.inv(matrices[row])
        u[row] = matrices[row] @ u[row]
    for row in reversed(range(grid - 1)):
        u[row] += matrices[row] @ (down[row + 1] * u[row + 1])
    return u
