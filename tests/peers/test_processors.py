"""Layers compiled for another processor against PyTorch."""

from pathlib import Path

from test_processors import AVX2, output_of, python


def test_layers_pass_on_avx2_alone():
    files = [Path(__file__).with_name(name) for name in ("test_shortcuts.py", "test_layers.py")]
    chosen = "test_shortcuts or test_any_ or (training and onvolutions)"
    assert " passed" in output_of(python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen, **AVX2))
