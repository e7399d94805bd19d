"""One job through all that distnet asks of an MPI library. `.ci/run` repeats it under each library."""

import numpy as np
from support.launching import run
from support.problems import assert_close, full_recipe

SCRIPT = """
import numpy as np
import distnet as dn
from support.problems import assert_same_on_every_rank, full_recipe, perceptron, table

world = dn.world()
assert world.size == 3
full_recipe(checkpoint="run", max_steps=10, progress=True)
results = {"resumed": full_recipe(checkpoint="run", epochs=4), "summed": full_recipe(epochs=4, strategy="allreduce")}
x = dn.shared(lambda: table()[0])
np.testing.assert_allclose(dn.predict(perceptron(), x), perceptron().output(x), atol=1e-12)
for name, arrays in results.items():
    assert_same_on_every_rank(arrays)
    if world.rank == 0:
        np.savez(name, **arrays)
world.barrier()
1 / (world.rank - 1)
world.barrier()
"""


def test_three_ranks_give_the_weights_of_one_process_and_an_error_ends_them(tmp_path):
    result = run(SCRIPT, 3, tmp_path, check=False)
    assert result.status != 0
    for text in ("3 ranks (shared memory)", "ZeroDivisionError", "failed; ending the job"):
        assert text in result.output, result.output
    expected = full_recipe(epochs=4)
    for name in ("resumed", "summed"):
        assert_close(np.load(tmp_path / f"{name}.npz"), expected)
