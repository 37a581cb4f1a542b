import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

pytest.register_assert_rewrite("oracle")

import backends  # noqa: E402
from ranks import Pool  # noqa: E402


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


@pytest.fixture(params=backends.NAMES)
def device(request):
    """Runs the test on each back end, and gives the device that its tensors belong on."""
    return backends.select(request.param)


@pytest.fixture(params=backends.WITH_INSTRUCTION_SETS)
def kernel_device(request):
    """Like `device`, with the C++ back end once per instruction set."""
    return backends.select(request.param)


@pytest.fixture(params=backends.ON_CPU)
def host_device(request):
    """Like `device`, less the GPU, where a fault is an assert that ends the process."""
    return backends.select(request.param)


@pytest.fixture(params=[name for name in backends.NAMES if name != "triton" or backends.GPU])
def compiled_device(request):
    """Like `device`, less the interpreter, for sizes that would take it minutes."""
    return backends.select(request.param)


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.stop()
