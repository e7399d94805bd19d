import io
import sys
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

# These run only when they are named: they need a launcher, the `peers` extra, or root and Debian's packages.
collect_ignore = ["mpi", "peers", "slurm", "hosts", "library"]
# Where these have no build, a test that imports one is left out, and is named at the end.
WITHOUT_A_BUILD = ("h5py", "onnxruntime") if sys.version_info >= (3, 15) else ()


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if config.getoption("--with-mpi"):
        import distnet as dn

        if dn.world().rank:  # one report is enough: `_judged` shows a failure on any rank
            config.get_terminal_writer()._file = io.StringIO()


def pytest_collection_modifyitems(items):
    """Where AVX2 is all that the processor has, running other tests again for it shows nothing new."""
    from distnet.kernels.runtime.processor import INSTRUCTIONS

    items[:] = [item for item in items if not (INSTRUCTIONS == "AVX2" and item.name.endswith("_on_avx2_alone"))]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report, error = (yield), call.excinfo and call.excinfo.value
    if isinstance(error, ModuleNotFoundError) and error.name in WITHOUT_A_BUILD:
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(error))
        report.lacks = error.name
        return report
    return _judged(report, item.config)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    return ("left out", "l", "LEFT OUT") if hasattr(report, "lacks") else None


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("left out", ()):
        terminalreporter.line(f"Left out, as {report.lacks} has no build for this Python: {report.nodeid}")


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
