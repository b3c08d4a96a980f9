import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Child processes import this checkout too, installed or not.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(ROOT), *(str(ROOT / part) for part in ("proto", "server", "client"))]
    + [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
)


@pytest.fixture(scope="session")
def corpus():
    folder = Path(os.environ.get("BATCHWELL_CORPUS", ROOT.parent / "shared" / "corpus"))
    if not folder.is_dir():
        pytest.skip(f"no corpus of real files at {folder}; set BATCHWELL_CORPUS")
    return folder.resolve()
