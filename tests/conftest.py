import os
from unittest import mock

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

pytest.register_assert_rewrite("oracle")

import backends  # noqa: E402
from ranks import Pool  # noqa: E402
from shardloss._engine.head import exchange  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="run the i-th of n parts of the tests: i/n")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--part").split("/"))
    items[:] = items[(index - 1) * len(items) // count : index * len(items) // count]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    backends.select(None)


_OTHERS = [backends.case("cpu"), backends.case("reference")]
_SETS = [backends.case(f"cpu-{name}") for name in ("avx512", "avx2", "portable")]
_ENDS_PROCESS = "on a GPU, a fault ends the process" if backends.GPU else None
_TOO_SLOW = "too large for Triton's interpreter" if backends.INTERPRETER else None


@pytest.fixture(params=[backends.case("triton"), *_OTHERS])
def device(request):
    """Runs the test on each back end, and gives the device that its tensors belong on."""
    return backends.select(request.param)


@pytest.fixture(params=[backends.case("triton"), *_SETS, backends.case("reference")])
def kernel_device(request):
    """Like `device`, with the C++ back end once per instruction set."""
    return backends.select(request.param)


@pytest.fixture(params=[backends.case("triton", _ENDS_PROCESS), *_OTHERS])
def host_device(request):
    """Like `device`, for tests of faults; see `faults.raises`."""
    return backends.select(request.param)


@pytest.fixture(params=[backends.case("triton", _TOO_SLOW), *_OTHERS])
def compiled_device(request):
    """Like `device`, for large sizes."""
    return backends.select(request.param)


@pytest.fixture(params=["skipping", "masking"])
def either_way(request):
    """A head on a CPU skips ignored tokens. This also gives it a GPU's default, which is not to."""
    with mock.patch.object(exchange, "counts_for_free", lambda _: request.param == "skipping"):
        yield


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.stop()
