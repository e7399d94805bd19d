"""A job to interrupt: `python resumable.py FOLDER SECONDS_A_STEP [TIME_LIMIT]`. The result is FOLDER/result.npz."""

import os
import sys
import time
from pathlib import Path

import numpy as np

import distnet as dn
from support.problems import full_recipe


def train(pause=0.0, **settings):
    os.environ["SECONDS_A_STEP"] = str(pause)  # in the closure, a checkpoint would count it as the transform's setting

    def dawdle(x, y, _random):
        if seconds := float(os.environ["SECONDS_A_STEP"]):
            os.write(1, f"rank {dn.world().rank} of {dn.world().size} is process {os.getpid()};\n".encode())
            time.sleep(seconds)
        return x, y

    return full_recipe(transform=dawdle, **settings)


if __name__ == "__main__":
    folder, (pause, *limit) = Path(sys.argv[1]), map(float, sys.argv[2:])
    result = train(pause, checkpoint=folder, time_limit=limit[0] if limit else None, progress=True)
    print("the script went on")
    if dn.world().rank == 0:
        np.savez(folder / "result.npz", **result)
