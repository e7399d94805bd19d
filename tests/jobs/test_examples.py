"""Each example, run as its first line says, at a small size."""

import gzip
import re
import struct

import numpy as np
import pytest
from sklearn.datasets import load_digits
from support.launching import ROOT, run

import distnet as dn


def example(name, ranks, folder, *arguments, **settings):
    return run(ROOT / "examples" / f"{name}.py", ranks, folder, *arguments, **settings)


def figure(result, before):
    [found] = re.findall(rf"{before} (-?[\d.]+)", result.output)  # once, whatever the rank count
    return float(found)


@pytest.fixture(scope="module")
def idx_folder(tmp_path_factory):
    """scikit-learn's digits, enlarged, in Fashion-MNIST's four files."""
    folder, digits = tmp_path_factory.mktemp("idx files"), load_digits()
    images = np.pad(np.kron(digits.images * 15, np.ones((3, 3))), ((0, 0), (2, 2), (2, 2)))
    for part, rows, ending, pack in (
        ("train", slice(300, None), ".gz", gzip.compress),
        ("t10k", slice(300), "", bytes),
    ):
        for name, array in (("images-idx3", images[rows]), ("labels-idx1", digits.target[rows])):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{name}-ubyte{ending}").write_bytes(pack(header + array.astype(np.uint8).tobytes()))
    return folder


def test_the_demo_trains_through_shared_memory(tmp_path):
    result = example("digits", 2, tmp_path)
    assert "2 ranks (shared memory)" in result.output
    assert figure(result, "test accuracy:") > 95


def test_the_classifier_stops_through_its_callback(idx_folder, tmp_path):
    result = example("train", 3, tmp_path, "--data", idx_folder, "--save", "model.safetensors")
    assert figure(result, "test accuracy") > 90
    assert figure(result, "after") < 100
    assert dn.load(tmp_path / "model.safetensors").output(np.zeros((1, 28, 28, 1))).shape == (1, 10)


def test_the_convolutional_network_resumes_and_learns(idx_folder, tmp_path):
    arguments = "--data", idx_folder, "--epochs", 8, "--checkpoint", "run"
    assert example("convolutional", None, tmp_path, *arguments, "--time-limit", 0, check=False).status == 75
    assert figure(example("convolutional", 2, tmp_path, *arguments), "test accuracy") > 80


def test_the_surrogate_beats_the_mean_solution(tmp_path):
    result = example("surrogate", 2, tmp_path, "--samples", 400, "--grid", 8, "--epochs", 12)
    assert figure(result, "relative error") < figure(result, "the mean solution has") / 2


def test_the_regression_reads_numbers_gaps_and_categories(tmp_path):
    random, lines = np.random.default_rng(0), ["id,depth,soil,yield"]
    for number in range(300):
        depth, soil = random.uniform(1000, 3000), random.integers(3)
        shown = "" if number == 7 else f"{depth:.1f}"
        lines.append(f"s{number},{shown},{['clay', 'sand', 'peat'][soil]},{(depth / 100) ** 2 + 300 * soil:.1f}")
    (tmp_path / "my data.csv").write_text("\n".join([*lines, "s300,1500,clay,"]))
    result = example("regression", 2, tmp_path, "my data.csv", "--target", "yield", "--drop", "id", "--epochs", 40)
    assert figure(result, "R2") > 0.9
    assert "300 rows, and 1 left out" in result.output
    assert "numbers: ['depth'], with 1 gaps; categories: ['soil']" in result.output


def test_the_custom_layer_is_checked_and_trained(tmp_path):
    result = example("custom_layer", 2, tmp_path, "--epochs", 20)
    assert "gradients agree" in result.output
    assert figure(result, "R2") > 0.99


def test_a_sweep_on_groups_gives_the_scores_of_one_process(tmp_path):
    arguments = "--epochs", 3, "--rates", 1e-5, 1e-2, 1e-3
    split, alone = (example("sweep", ranks, tmp_path, *arguments) for ranks in (4, None))
    assert figure(split, "best rate") == 0.01
    for rate in ("1e-05", "0.01", "0.001"):
        label = f"rate {rate}: held-out accuracy"
        assert figure(split, label) == pytest.approx(figure(alone, label), abs=0.7)
