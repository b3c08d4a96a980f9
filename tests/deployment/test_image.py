"""What the image relies on, as far as it can be checked with no engine. docker/verify runs the image itself."""

import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tests.conftest import DOCKER
from tests.support import BATCHWELL, ServerProcess, numbered

WITHOUT_TORCH = [sys.executable, "-c", "import sys; sys.modules['torch'] = None; import batchwell.cli as c; c.main()"]


@pytest.mark.parametrize(("linter", "file"), [("hadolint", "Dockerfile"), ("shellcheck", "verify")])
def test_lint(linter, file):
    if not shutil.which(linter):
        pytest.skip(f"{linter} is not installed")
    result = subprocess.run([linter, DOCKER / file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_server_and_the_health_check_need_no_torch(tmp_path):
    np.savez(tmp_path / "train.npz", **numbered(10))
    with ServerProcess(tmp_path / "train.npz", command=WITHOUT_TORCH, env={"BATCHWELL_TOKEN": "a-token"}) as server:
        env = {**os.environ, "BATCHWELL_LISTEN": server.address}
        assert subprocess.run([*WITHOUT_TORCH, "status", "--health"], env=env).returncode == 0


def test_a_file_that_needs_torch_says_so(tmp_path):
    import torch

    torch.save({"x": torch.zeros(4, 2)}, tmp_path / "train.pt")
    result = subprocess.run([*WITHOUT_TORCH, "inspect", tmp_path / "train.pt"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "needs a package that cannot be imported (import of torch" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_containers_first_process_obeys_sigterm_before_it_listens(tmp_path):
    as_first_process = ["unshare", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*as_first_process, "true"]).returncode:
        pytest.skip("making a PID namespace takes unshare and root")
    os.mkfifo(token := tmp_path / "token")
    command = [*as_first_process, *BATCHWELL, "serve", "train.npz", "--token-file", token]
    with psutil.Popen(command) as unshare, token.open("w"):
        (server,) = unshare.children()
        server.terminate()  # it waits for its token now
        assert unshare.wait(30) == 0
