import gc
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DOCKER = ROOT / "docker"

# Child processes import this checkout too, installed or not.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(ROOT), *(str(ROOT / part) for part in ("proto", "server", "client"))]
    + [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
)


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
def address():
    """A server with `numbered` datasets of 1,000 rows ("small") and 100,000 ("large")."""
    from batchwell.server import serve
    from tests.support import numbered

    with serve({"small": numbered(1000), "large": numbered(100_000)}, device="cpu") as server:
        yield server.address


@pytest.fixture(params=["shared", "wire"])
def transport(request):
    return request.param


@pytest.fixture
def small(address, transport):
    from batchwell.client import connect

    return connect(address, "small", transport=transport)
