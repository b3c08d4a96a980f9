import pytest

from tests.cuda import stand_in
from tests.cuda.worker import Worker


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The variables that give a process the stand-in driver."""
    pytest.importorskip("cuda.bindings")
    if not (stand_in.find_header() and stand_in.find_compiler()):
        pytest.skip("the stand-in driver needs a C compiler, and cuda.h from nvidia-cuda-runtime")
    return stand_in.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def worker(driver):
    with Worker(driver, stand_in.pass_on) as process:
        yield process
