"""Real jobs of two ranks."""

import json
import os
import subprocess
import sys

from batchwell.server import serve
from tests.client.epochs.ddp_job import BATCH_SIZE, ROWS
from tests.client.model import dealt, order
from tests.support import free_address, numbered


def run_job(launcher, folder, *addresses):
    result = subprocess.run(
        [sys.executable, *launcher, "-m", "tests.client.epochs.ddp_job", folder, *addresses],
        capture_output=True,
        text=True,
        timeout=220,
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
    )
    assert (result.returncode, result.stderr) == (0, "")


def written(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def check_share(batches, epoch, rank):
    own = dealt(order(ROWS, epoch), BATCH_SIZE, rank, 2)
    assert batches[: len(own)] == own
    assert [len(batch) for batch in batches] == [BATCH_SIZE] * 6 + [1]


def test_torchrun(address, tmp_path):
    host, port = free_address().split(":")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-addr={host}", f"--master-port={port}"]
    with serve({"large": numbered(999)}, device="cpu") as other:
        run_job(torchrun, tmp_path, address, other.address)
    ranks = [written(tmp_path, rank) for rank in range(2)]

    for transport in ("shared", "wire"):
        for rank, results in enumerate(each[transport] for each in ranks):
            assert (results["length"], len(results["passes"])) == (7, 6)
            for epoch, batches in enumerate(results["passes"]):
                check_share(batches, epoch, rank)
            assert results["resumed"] == dealt(order(ROWS, 6)[4 * BATCH_SIZE :], 5, rank, 2)
            assert results["alone"] == order(ROWS, 0, seed=rank)
        assert sorted(row for each in ranks for row in each[transport]["evaluated"]) == list(range(ROWS))

    first, second = (
        [row for each in ranks for batch in each["mixed"]["passes"][epoch] for row in batch] for epoch in range(2)
    )
    assert (len(first), len(set(first + second))) == (33 + 1, 33 + 40)  # one row pads the last step
    assert sum(row < 60 for row in second) == 30
    assert ["mixed by" in warning for each in ranks for warning in each["mixed"]["warnings"]] == [True]

    assert [each["seeds"]["false alarms"] for each in ranks] == [0, 0]
    warnings = [warning for each in ranks for warning in each["seeds"]["warnings"]]
    assert sorted("SHA-256" in warning for warning in warnings) == [False, True]  # of the seed, and of the split
    assert any("rank 0 has seed=0" in warning and "rank 1 has seed=1" in warning for warning in warnings)

    assert [len(each["errors"]) for each in ranks] == [0, 2]
    for error in ranks[1]["errors"]:
        assert "rank 0 has 100,000 rows" in error
        assert "rank 1 has 999 rows" in error


def test_ranks_that_inherit_or_unpickle_their_streams(address, tmp_path):
    run_job([], tmp_path, address)
    for method in ("fork", "spawn"):
        assert written(tmp_path / method, "parent") == 2 * [dealt(order(ROWS, 1), BATCH_SIZE)]
        for rank in range(2):
            results = written(tmp_path / method, rank)
            assert len(results["streams"]) == 2
            for bare, behind_workers in results["streams"]:
                check_share(bare, 1, rank)
                check_share(behind_workers, 2, rank)
            check_share(results["in worker"], 0, rank)
