"""Which tests a run takes, and on what device. CONTRIBUTING.md describes the runs."""

import gc
import os
from collections import Counter
from pathlib import Path

# PyTorch's own error is the tests' yardstick, and a BLAS rounds in another order on each processor.
# These settings, which must precede the import of torch, give all processors the same code.
os.environ.setdefault("MKL_CBWR", "COMPATIBLE")
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

pytest.register_assert_rewrite("oracle", "calls")

import backends  # noqa: E402
import faults  # noqa: E402
import seeds  # noqa: E402
from ranks import Pool  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--failures", type=Path, help="a file that gets each failure at once")
    parser.addoption("--seed", type=int, default=0, help="of every test's random numbers")


class FailureLog:
    """pytest reports failures at its end, which a run that is cut short never reaches."""

    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.failed:
            with self.path.open("a") as file:
                file.write(f"===== {report.nodeid}\n{report.longreprtext}\n\n")

    pytest_collectreport = pytest_runtest_logreport


def pytest_configure(config):
    seeds.choose(config.getoption("--seed"))
    if (path := config.getoption("--failures")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailureLog(path))


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _on_triton(item):
    return "triton" in (value for value in _parameters(item).values() if isinstance(value, str))


def _belongs_to_this_run(item):
    needs_gpu, needs_compiled = (item.get_closest_marker(name) for name in ("gpu", "compiled"))
    if backends.GPU:
        return needs_gpu
    if backends.COMPILED:  # under ptxrun alone
        return needs_compiled and _on_triton(item) and not needs_gpu
    return not (needs_gpu or (needs_compiled and _on_triton(item)))


def _keep_one_case(items):
    """Marks a test's other cases as slow: Triton's interpreter is, and so is compiling a variant.

    It keeps the last parameters on the first size of group, for each kind of call.
    """
    alike = {}
    for item in items:
        names = ["call", *(each.args[0] for each in item.iter_markers("gpu_each") if backends.GPU)]
        key = item.path, item.originalname, *map(_parameters(item).get, names)
        if not item.get_closest_marker("slow"):
            alike.setdefault(key, []).append(item)
    for cases in alike.values():
        world = _parameters(cases[0]).get("world")
        kept = [each for each in cases if _parameters(each).get("world") == world][-1]
        for item in cases:
            if item is not kept:
                item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)  # -m and -k choose among what this leaves
def pytest_collection_modifyitems(items):
    on_triton = [
        item
        for item in items
        if _on_triton(item) or (backends.GPU and "any_device" in item.fixturenames)
    ]
    for item in on_triton * backends.GPU:
        item.add_marker("gpu")
    _keep_one_case(item for item in on_triton if not item.get_closest_marker("compiled"))
    items[:] = filter(_belongs_to_this_run, items)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """A GPU's error stays with its process. pytest-xdist replaces a worker that ends."""
    if "PYTEST_XDIST_WORKER" in os.environ and backends.CARD and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def pytest_collection_finish():
    gc.freeze()  # or each measurement of memory walks all of PyTorch's objects


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


def pytest_terminal_summary(terminalreporter):
    skips = terminalreporter.stats.get("skipped", [])
    for reason, count in Counter(report.longrepr[2] for report in skips).most_common():
        terminalreporter.write_line(f"{count:4} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(autouse=True)
def _fresh_state():
    seeds.start()
    yield
    backends.select(None)


_OTHERS = [backends.case("cpu"), backends.case("reference")]
_SETS = [backends.case(f"cpu-{name}") for name in ("avx512", "avx2", "portable")]


@pytest.fixture(params=[backends.case("triton"), *_OTHERS])
def device(request):
    """Runs the test on each back end, and gives the device that its tensors belong on."""
    return backends.select(request.param)


@pytest.fixture(params=[backends.case("triton"), *_SETS, backends.case("reference")])
def kernel_device(request):
    """Like `device`, with the C++ back end once per instruction set."""
    return backends.select(request.param)


@pytest.fixture(params=[backends.case("triton", backends.CARD and faults.ENDS_PROCESS), *_OTHERS])
def host_device(request):
    """Like `device`, for tests of faults; see `faults.raises`."""
    return backends.select(request.param)


@pytest.fixture(params=[*[backends.case("triton")] * backends.COMPILED, *_OTHERS])
def compiled_device(request):
    """Like `device`, for sizes that are too large for Triton's interpreter."""
    return backends.select(request.param)


@pytest.fixture
def any_device():
    """The run's own device with its default back end, for tests of the Python layer."""
    return backends.DEVICE


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.stop()
