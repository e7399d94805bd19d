import io
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

# These run only when they are named: they need a launcher, the `peers` extra, or root and Debian's packages.
collect_ignore = ["mpi", "peers", "slurm", "hosts"]


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if config.getoption("--with-mpi"):
        import distnet as dn

        if dn.world().rank:  # one report is enough: `_judged` shows a failure on any rank
            config.get_terminal_writer()._file = io.StringIO()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _judged(report, config):
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"a skip counts as a failure: {report.longrepr}"
    if report.failed and config.getoption("--with-mpi"):
        from distnet.distributed import mpi

        # The other ranks would wait for this one for ever.
        config.pluginmanager.getplugin("capturemanager").suspend_global_capture(in_=True)
        mpi.abort(f"\n{report.nodeid} failed on rank {mpi.MPI.COMM_WORLD.rank}:\n{report.longreprtext}\n")
    return report


@pytest.fixture
def shared_folder(tmp_path):
    """An empty folder with the same path on every rank."""
    import distnet as dn

    return Path(dn.world().broadcast(tmp_path))
