"""Many ranks, a message over 2 GiB, and the memory that ranks hold."""

import json

import numpy as np
import pytest
from support.launching import run
from support.problems import assert_close, full_recipe


@pytest.mark.large
def test_32_ranks_are_exact_and_none_holds_memory_for_each_of_the_others(tmp_path):
    script = """
        import tracemalloc
        import numpy as np
        import distnet as dn
        from support.problems import assert_same_on_every_rank, fit, full_recipe, network, table

        result = full_recipe(epochs=2)  # batches of 17, so that most steps leave some ranks without rows
        assert_same_on_every_rank(result)
        if dn.world().rank == 0:
            np.savez("result.npz", **result)

        model = network(dn.Dense(6, 500), dn.Tanh(), dn.Dense(500, 500), dn.Dense(500, 3))
        size, settings = model.parameters["2.weight"].nbytes, {"max_steps": 2, "validation_data": table(21)}
        fit(model, **settings)  # loads the kernels
        tracemalloc.start()
        cost = dn.Cost(model, dn.CrossEntropy())
        with dn.Trainer(cost, dn.Adam()) as trainer:
            trainer.step(*table(17))
            assert tracemalloc.get_traced_memory()[0] < 1.5 * size  # Adam's whole state alone would be 2
        fit(model, checkpoint="run", **settings)
        assert tracemalloc.get_traced_memory()[1] < 12 * size
    """
    run(script, 32, tmp_path, timeout=280)
    assert_close(np.load(tmp_path / "result.npz"), full_recipe(epochs=2))


@pytest.mark.large
def test_messages_over_2_gib_arrive(tmp_path):
    script = """
        import numpy as np
        import distnet as dn

        world, size = dn.world(), 2**31 + 4096
        marks = np.append(np.arange(0, size, 2**27 - 1), size - 1)
        sent = np.zeros(size, np.uint8)
        sent[marks] = np.arange(1, len(marks) + 1)
        received = world.broadcast(sent if world.rank == 0 else None)
        assert received.size == size and (received[marks] == sent[marks]).all()

        numbers = received.view(np.float32)
        numbers[marks // 4] = marks + world.rank * marks
        with world.operation("a gradient's sum"):
            world.sum_in_place(numbers)
        assert np.allclose(numbers[marks // 4], 3 * marks)
    """
    run(script, 2, tmp_path)


def test_ranks_hold_one_copy_of_shared_data_even_while_it_loads(tmp_path):
    script = """
        import json, re
        from pathlib import Path
        import numpy as np
        import distnet as dn

        def held(file, field):
            return int(re.search(rf"{field}:\\s+(\\d+)", Path("/proc/self", file).read_text())[1]) * 1024

        def load():
            x = np.ones((400_000, 250), np.float32)
            return x[:-100], x[-100:], np.zeros(len(x) - 100, np.uint8)

        def train(x, y):
            cost = dn.Cost(dn.Dense(250, 2), dn.CrossEntropy())
            dn.fit(cost, x, y, optimizer=dn.SGD(), batch_size=4096, epochs=1, progress=False)

        train(np.ones((9000, 250), np.float32), np.zeros(9000, np.uint8))
        before, peak_before = held("smaps_rollup", "Pss"), held("status", "VmHWM")
        x, _, y = dn.shared(load)
        peak = held("status", "VmHWM") - peak_before
        train(x, y)
        copies = dn.world().sum(np.array([held("smaps_rollup", "Pss") - before, peak])) / x.nbytes
        if dn.world().rank == 0:
            print(json.dumps(copies.tolist()))
    """
    held, peak = json.loads(run(script, 4, tmp_path).output.splitlines()[-1])
    assert 0.9 < held < 1.2
    assert peak < 1.2
