"""Training gives the same weights on each instruction set, up to rounding. `train-on-arm` does the same for Arm."""

from pathlib import Path

import numpy as np
from support.launching import run

OLDER = {"SSE2": "", "AVX2": "+avx,+avx2,+fma"}


def test_older_instructions_give_the_weights_of_this_processor(tmp_path):
    script = Path(__file__).with_name("training_run.py")
    run(script, None, tmp_path, "own.npy")
    for name, features in OLDER.items():
        older = {"DISTNET_CPU_NAME": "x86-64", "DISTNET_CPU_FEATURES": features}
        assert f"trained with {name} " in run(script, None, tmp_path, name, env=older).output
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), np.load(tmp_path / "own.npy"), rtol=0, atol=5e-6)
