"""One run of the Ray example: two trials, then two workers, of which one is killed in its second epoch."""

import contextlib
import importlib.metadata
import json
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.version import Version

from batchwell.client.frameworks.ray import RAY
from tests.client.model import first_epochs, in_step_order
from tests.conftest import ROOT
from tests.deployment.nodes import Node, why_not
from tests.markdown import code_blocks

pytestmark = pytest.mark.timeout(480)  # Ray starts some twenty processes, and most import pandas or torch

ROWS, EPOCHS, EPOCH_STEPS = 3001, 3, 24
CHECKPOINT_STEP = EPOCH_STEPS + 20
FATAL_STEP = CHECKPOINT_STEP + 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the job has left."""
    if not any(Version(each.version) >= Version(RAY.tested) for each in importlib.metadata.distributions(name="ray")):
        pytest.skip(f"it needs Ray {RAY.tested}, and so pyarrow 23 or later")
    if reason := why_not():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("ray")
    write_digits(folder)
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for Ray's sockets
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # without one, Ray asks the clouds' metadata services
        env = {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # a report waits for the next check
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process fewer at each start
            "RAY_memory_monitor_refresh_ms": "0",  # or it kills workers when other tests fill the memory
            "RAY_worker_niceness": "0",  # or they starve beside other tests
            "GLOO_SOCKET_IFNAME": "lo",
        }
        node = Node("127.0.0.1", folder, stack)
        node.set_hosts([(socket.gethostname(), "127.0.0.1"), ("mapped", "::ffff:127.0.0.1")])
        node.run("ip", "link", "set", "lo", "up")
        # All of Ray's processes, and the server, end with the shell. It also reaps their orphans.
        contained = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit $?', "sh"]
        job = node.start(
            *contained, sys.executable, "-m", "tests.client.frameworks.ray_job", folder, FATAL_STEP, env=env
        )
        assert job.wait() == 0, job.output()
        (folder / "output.txt").write_text(job.output())
    return folder


@pytest.fixture(scope="module")
def records(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*.json")]


def write_digits(folder):
    """A digit is a bright band, and two pixels of the last line hold the row's number."""
    rows = np.arange(ROWS)
    x = np.zeros((ROWS, 28, 28), np.uint8)
    x[rows, rows % 10] = 255
    x[:, -1, 0], x[:, -1, 1] = divmod(rows, 256)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", rows % 10)


def test_trials_and_workers_map_one_copy(records):
    roles = sorted(record["role"] for record in records)
    assert roles == ["rank 0", "rank 1", "restarted rank 0", "restarted rank 1", "trial", "trial"]
    (segments,) = {tuple(record["segments"]) for record in records}
    assert len(segments) == 1


def test_each_trial_has_a_whole_epoch_to_itself(records):
    first, second = (in_step_order([record["batches"]]) for record in records if record["role"] == "trial")
    assert first == second
    assert len(first) == len(set(first)) == round(0.8 * ROWS)


def test_restarted_workers_go_on_from_the_checkpoint(folder, records):
    batches = {record["role"]: record["batches"] for record in records}
    assert len(batches["rank 1"]) == FATAL_STEP
    ranks = [batches[rank][:CHECKPOINT_STEP] + batches[f"restarted {rank}"] for rank in ("rank 0", "rank 1")]
    assert in_step_order(ranks) == first_epochs(ROWS, EPOCHS)
    assert torch.load(folder / "final" / "optimizer.pt")["state"][0]["step"] == EPOCHS * EPOCH_STEPS


def test_prepare_data_loader_does_not_lose_a_batch_silently(folder, records):
    ((error, warning),) = (record["messages"] for record in records if record["role"] == "rank 0")
    assert "prepare_data_loader takes a DataLoader, and not a Batchwell stream" in error
    assert "prepare_data_loader takes each of this stream's batches one step early" in warning
    assert "prepare_data_loader" not in (folder / "output.txt").read_text()


def test_the_recipe_quotes_the_example():
    example = (ROOT / "examples" / "with_ray.py").read_text()
    for block in code_blocks("docs/recipes.md", "Ray"):
        assert block.strip() in example
