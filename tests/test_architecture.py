import ast

import pytest

from tests.conftest import ROOT
from tests.support import run_python


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("proto/batchwell/protocol", {"v1", "protocol"}),
        ("client/batchwell/client", {"v1", "protocol", "client"}),
        ("server/batchwell/server", {"v1", "protocol", "server"}),
    ],
)
def test_dependencies_point_one_way(folder, allowed):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    assert {name.split(".")[1] for name in imported if name.startswith("batchwell.")} == allowed


def test_a_trainer_imports_no_reader_and_leaves_cuda_alone(address):
    script = """
        import sys, torch
        before = set(sys.modules)
        from batchwell.client import *
        connect(sys.argv[1], "small").batches(4)
        new = {name.split(".")[0] for name in set(sys.modules) - before}
        print(new & {"h5py", "scipy", "PIL", "pyarrow", "cuda", "uvloop"}, torch.cuda.is_initialized())
    """
    assert run_python(script, address).stdout.strip() == "set() False"
