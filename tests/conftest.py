import gc
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DOCKER = ROOT / "docker"

# The tests share the cores, where the idle threads of OpenMP and OpenBLAS would spin in the way of the busy ones.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

# Child processes import this checkout too, installed or not.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(ROOT), *(str(ROOT / part) for part in ("proto", "server", "client"))]
    + [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the imported modules, which it would scan again and again, also in each fork."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports no other tests, since a machine with a card may lack the packages that they need."""
    if config.getoption("markexpr") == "gpu" and collection_path.parent == ROOT / "tests":
        return collection_path.name != "gpu"
    return None


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, so that paths read as users write them."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def without_collector():
    """So that whatever a reference cycle holds stays held."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def corpus():
    folder = Path(os.environ.get("BATCHWELL_CORPUS", ROOT.parent / "shared" / "corpus"))
    if not folder.is_dir():
        pytest.skip(f"no corpus of real files at {folder}; set BATCHWELL_CORPUS")
    return folder.resolve()


@pytest.fixture(scope="session")
def misread(corpus):
    """Small files that release 0.1.0 read wrongly."""
    folder = corpus.parent / "misread"
    if not folder.is_dir():
        pytest.skip(f"no folder of misread files at {folder}")
    return folder


@pytest.fixture(scope="session")
def address():
    """A server with `numbered` datasets of 1,000 rows ("small") and 100,000 ("large")."""
    from batchwell.server import serve
    from tests.support import numbered

    with serve({"small": numbered(1000), "large": numbered(100_000)}, device="cpu") as server:
        yield server.address


@pytest.fixture
def own_server(tmp_path_factory, monkeypatch):
    """A socket folder for `load` in this test and its children. The server there is stopped afterwards."""
    from tests.local.support import OwnServer

    with OwnServer(tmp_path_factory.mktemp("sockets"), monkeypatch) as server:
        yield server


@pytest.fixture(params=["shared", "wire"])
def transport(request):
    return request.param


@pytest.fixture
def small(address, transport):
    from batchwell.client import connect

    return connect(address, "small", transport=transport)


@pytest.fixture
def machine(tmp_path):
    """Builds a made-up /proc, with control groups."""
    mount = tmp_path / "control groups"

    def build(membership, mounted, root="/", groups=()):
        files = {
            tmp_path / "meminfo": "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n",
            tmp_path / "self/cgroup": membership,
            tmp_path / "self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n"
            + f"2 1 0:2 {root} {mount} rw shared:4 - ".replace("l g", r"l\040g")
            + mounted,
        }
        files |= {mount / group / name: text for group in groups for name, text in groups[group].items()}
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}")
        return tmp_path

    return build
