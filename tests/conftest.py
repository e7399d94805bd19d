import os

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """tests/mpi runs under a launcher, with --with-mpi."""
    return (collection_path.name == "mpi" and not config.getoption("--with-mpi")) or None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"a skipped test counts as a failure: {report.longrepr}"
    if report.failed and item.config.getoption("--with-mpi"):
        from distnet.distributed import mpi

        # The other ranks would wait for this one for ever.
        item.config.pluginmanager.getplugin("capturemanager").suspend_global_capture(in_=True)
        mpi.abort(
            f"\n{item.nodeid} failed on rank {mpi.MPI.COMM_WORLD.rank}, process {os.getpid()}:\n{report.longreprtext}\n"
        )
    return report
