"""The servers and the Job without a cluster: their own commands and addresses, on two nodes made of namespaces."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("yaml", reason="it reads the manifests, and comes with the `test` extra")

from batchwell.client import ROW, connect
from tests.conftest import DOCKER
from tests.deployment import rank
from tests.deployment.manifests import containers, server_arguments, trainers_address
from tests.deployment.nodes import two_nodes, why_not
from tests.support import eventually, numbered

ROWS = 100_000  # as in the `address` fixture's "large"


@pytest.fixture
def nodes(tmp_path):
    if reason := why_not():
        pytest.skip(reason)
    with two_nodes(tmp_path) as nodes:
        yield nodes


def start_servers(nodes, folder, datasets):
    _, source, *options = containers("servers.yaml")["server"]["args"]
    servers = []
    for node, arrays in zip(nodes, datasets, strict=True):
        (folder / node.ip).mkdir()
        np.savez(folder / node.ip / source, **arrays)
        servers.append(node.serve(folder / node.ip / source, *options))
    for server in servers:
        server.wait_until_ready()
    return servers


def start_job(nodes, *arguments, addresses=None):
    """The Job's command on each node, with these arguments in its script's place."""
    trainer = containers("job.yaml")["trainer"]
    _, *options, _ = trainer["command"]
    env = {"BATCHWELL_ADDRESS": addresses or trainers_address("servers.yaml"), "OMP_NUM_THREADS": "1"}
    return [
        node.start(
            *(sys.executable, "-m", "torch.distributed.run"),
            *(option.replace("$(JOB_COMPLETION_INDEX)", str(index)) for option in options),
            *arguments,
            env=env,
        )
        for index, node in enumerate(nodes)
    ]


def finish(job):
    return [(pod.wait(180), pod.output()) for pod in job]


def segment_inode(server):
    descriptors = Path(f"/proc/{server.process.pid}/fd").iterdir()
    (inode,) = {each.stat().st_ino for each in descriptors if "memfd:batchwell" in str(each.resolve())}
    return inode


def test_ranks_map_their_own_nodes_copy_and_fail_over_with_no_row_lost(nodes, tmp_path, address):
    servers = start_servers(nodes, tmp_path, [numbered(ROWS)] * 2)
    copies = [segment_inode(server) for server in servers]
    # The same list for all, so that the second node's ranks have to prefer the second address.
    addresses = ",".join(f"{node.ip}:50051" for node in nodes)
    job = start_job(nodes, "--nproc-per-node=2", "-m", rank.__name__, tmp_path, addresses=addresses)
    eventually(lambda: len(list(tmp_path.glob("paused-*"))) == 4 or any(pod.poll() for pod in job), 180)
    servers[1].kill()
    (tmp_path / "go-on").touch()
    (first_status, first_log), (second_status, second_log) = finish(job)
    assert (first_status, second_status) == (0, 0), first_log + second_log

    records = [json.loads((tmp_path / f"rank-{number}.json").read_text()) for number in range(4)]
    assert [each["mapped"] for each in records] == [[copies[0]]] * 2 + [[copies[1]]] * 2
    assert [each["transports"] for each in records] == [["shared-memory"] * 2] * 2 + [["shared-memory", "wire"]] * 2
    assert f"by the wire from {nodes[0].ip}:50051" in second_log
    assert "by the wire" not in first_log

    lone_trainer = connect(address, "large").batches(ROWS, ROW, seed=rank.SEED)
    for epoch in range(2):
        steps = zip(*(each["epochs"][epoch] for each in records), strict=True)
        order = [row for step in steps for batch in step for row in batch]
        assert [order] == [rows.tolist() for rows in lone_trainer]
        assert sorted(order) == list(range(ROWS))


def test_the_jobs_trainer_learns_on_both_nodes(nodes, tmp_path):
    start_servers(nodes, tmp_path, [numbered(4096)] * 2)
    for number, (status, log) in enumerate(finish(start_job(nodes, DOCKER / "trainer.py"))):
        assert status == 0, log
        losses = re.findall(rf"rank {number}, epoch \d: 2,048 rows by shared-memory, loss (\S+)", log)
        assert len(losses) == 3, log
        assert float(losses[-1]) < float(losses[0])


def test_the_jobs_trainer_joins_the_stateful_sets_parts(nodes, tmp_path):
    address = trainers_address("parts.yaml")
    for index, node in enumerate(nodes):
        labels = {"apps.kubernetes.io/pod-index": str(index)}
        _, source, *options = server_arguments(containers("parts.yaml")["server"], labels)
        (tmp_path / node.ip).mkdir()
        np.savez(tmp_path / node.ip / source, **numbered(4096))
        node.serve(tmp_path / node.ip / source, *options)
    nodes[1].set_hosts([(address.split(":")[0], node.ip) for node in nodes])
    env = {"BATCHWELL_ADDRESS": address, "RESOLV_MULTI": "on"}
    ((status, log),) = finish([nodes[1].start(sys.executable, DOCKER / "trainer.py", "--epochs=1", env=env)])
    assert status == 0, log
    assert "epoch 0: 4,096 rows by shared-memory+wire" in log


@pytest.mark.parametrize(
    ("addresses", "complaint"),
    [(None, "The servers are not replicas"), ("batchwell-local:50051", "The ranks' servers hold different data")],
    ids=["each rank knows both servers", "each rank knows only its own"],
)
def test_servers_that_differ_in_one_value_stop_the_job(nodes, tmp_path, addresses, complaint):
    changed = numbered(4096)
    changed["x"][1234, 2] += 1
    start_servers(nodes, tmp_path, [numbered(4096), changed])
    (first_status, first_log), (second_status, second_log) = finish(
        start_job(nodes, DOCKER / "trainer.py", addresses=addresses)
    )
    assert 0 not in (first_status, second_status)
    assert f"DatasetChanged: {complaint}" in first_log + second_log
    assert "epoch 0" not in first_log + second_log
