"""Jobs over real TCP between network namespaces. Needs root and iproute2."""

import re

import numpy as np
from support.launching import ROOT, run
from support.problems import assert_close, full_recipe

THREE_HOSTS = [ROOT / "tests/support/with-hosts", 3, "10gbit"]  # the launcher deals ranks to them in turn


def passed(result):
    return int(re.search(r"(\d+) passed", result.output)[1])


def run_tests(folder, ranks, *arguments, prelude=""):
    script = f"import sys, pytest\n{prelude}\nsys.exit(pytest.main(['-q', '--with-mpi', *sys.argv[1:]]))"
    return passed(run(script, ranks, folder, *arguments, prefix=THREE_HOSTS, timeout=240))


def test_the_contract_of_every_strategy_holds_on_hosts_with_unequal_ranks(tmp_path):
    small_buckets = (
        "from distnet.distributed import transfer; from distnet.distributed.strategies import buckets\n"
        "buckets._BUCKET_BYTES = transfer._SMALLEST_SLICE_BYTES = 128; buckets._BUCKET_BYTES_FOR_EACH_RANK = 0"
    )
    files = [ROOT / "tests/mpi" / name for name in ("test_strategies.py", "test_slow_networks.py")]
    selection = "not (allreduce or fallback or summary)"
    assert run_tests(tmp_path, 4, *files, "-k", selection, prelude=small_buckets) > 50


def test_factors_in_place_of_gradients_on_hosts_with_unequal_ranks(tmp_path):
    smaller = "from distnet.distributed.strategies import buckets; buckets._BUCKET_BYTES = 1 << 17"
    assert run_tests(tmp_path, 5, ROOT / "tests/mpi/test_factors.py", "-k", "not uneven", prelude=smaller) > 10


def test_what_only_several_hosts_show(tmp_path):
    assert run_tests(tmp_path, 7, ROOT / "tests/hosts/on_three_hosts.py") >= 10


def test_hosts_on_one_machine_share_its_cores(tmp_path):
    script = """
        import os
        import distnet as dn
        from distnet.kernels.runtime.threads import thread_count
        world = dn.world()
        assert world.sum(thread_count()) <= max(3, len(os.sched_getaffinity(0)))
    """
    run(script, 3, tmp_path, prefix=THREE_HOSTS)


def test_a_file_that_one_host_lacks_ends_the_job_and_names_that_host(tmp_path):
    for host in ("10.77.0.1", "10.77.0.3"):
        np.save(tmp_path / f"{host}.npy", np.zeros((9, 6)))
    script = """
        import socket
        from support.problems import fit, perceptron
        fit(perceptron(), (f"{socket.gethostname()}.npy", [0] * 9))
    """
    result = run(script, 3, tmp_path, prefix=THREE_HOSTS, check=False, timeout=60)
    assert result.status != 0
    assert "could not read 10.77.0.2.npy on host 10.77.0.2" in result.output


def test_cutting_a_link_ends_the_job_with_a_message_and_it_resumes(tmp_path):
    script = """
        import subprocess, sys
        import numpy as np
        import distnet as dn
        from support.problems import full_recipe

        batches = []

        def cut(x, y, random):
            batches.append(x)
            if sys.argv[1] == "cut" and dn.world().rank == 2 and len(batches) == 12:
                subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
            return x, y

        settings = {"checkpoint": "run", "checkpoint_every": 0, "progress": True}
        result = full_recipe(epochs=3, transform=cut, stall_timeout=3 if sys.argv[1] == "cut" else 60, **settings)
        if dn.world().rank == 0:
            np.savez("result.npz", **result)
    """
    result = run(script, 4, tmp_path, "cut", prefix=THREE_HOSTS, check=False, timeout=90)
    assert result.status != 0
    assert re.search(r"ending the job.*rank 2 .*cut off from the network", result.output), result.output
    assert re.search(r"resuming from step (9|10)", run(script, 3, tmp_path, "resume", prefix=THREE_HOSTS).output)
    assert_close(np.load(tmp_path / "result.npz"), full_recipe(epochs=3))
