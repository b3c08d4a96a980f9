"""A dataset in parts on three nodes, which a trainer names once, through a kill, a move and a partition."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from batchwell.client import ROW, connect
from tests.deployment.nodes import network_of, why_not
from tests.support import eventually, numbered

ROWS = 100_000  # as in the `address` fixture's "large"
IPS = [f"10.213.0.{number}" for number in (1, 2, 3)]
MOVED, REPLICA = "10.213.0.12", "10.213.0.13"

TRAINER = """
import json, sys, time, torch, batchwell
from pathlib import Path
from batchwell.client.link import channels

# So that a cut link is noticed in 7 s and not in 20.
channels._OPTIONS = tuple((name, 2000 if name.endswith("timeout_ms") else value) for name, value in channels._OPTIONS)
folder = Path(sys.argv[1])
data = batchwell.connect("parts:50051", tls=folder / "server.pem", timeout=120)
stream, order = data.batches(500, ("x", "y"), seed=5), []
for epoch in range(4):
    for x, y in stream:
        assert torch.equal(x, (y[:, None] * 4 + torch.arange(4)).float())
        order += y.tolist()
        if len(order) in (1000, 40_000):  # soon after a start, when little has been fetched ahead
            print(f"paused at {len(order)} by {stream.transport}", flush=True)
            while not (folder / f"go-on-{len(order)}").exists():
                time.sleep(0.05)
(folder / "order.json").write_text(json.dumps(order))
"""


def test_a_killed_part_is_waited_for_and_a_cut_off_one_is_replaced_by_its_replica(tmp_path, address):
    if reason := why_not() or (not shutil.which("openssl") and "making a certificate needs openssl"):
        pytest.skip(reason)
    certificate = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=parts "
        "-addext subjectAltName=DNS:parts -keyout server.key -out server.pem"
    )
    subprocess.run(certificate.split(), cwd=tmp_path, check=True, capture_output=True)
    np.savez(tmp_path / "large.npz", **numbered(ROWS))

    def serve(node, ip, index):
        tls = "--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server.key"
        return node.serve(tmp_path / "large.npz", "--device=cpu", f"--part={index}/3", *tls, listen=f"{ip}:50051")

    with network_of(tmp_path, IPS) as (first, second, third):

        def name(*ips):
            first.set_hosts([("parts", ip) for ip in ips])

        def printed(text):
            eventually(lambda: text in trainer.output() or trainer.poll() is not None, 120)
            assert text in trainer.output()

        servers = [serve(node, node.ip, index) for index, node in enumerate((first, second, third))]
        name(*IPS)
        trainer = first.start(sys.executable, "-c", TRAINER, tmp_path, env={"RESOLV_MULTI": "on"})
        printed("paused at 1000 by shared-memory+wire")

        servers[1].kill()
        (tmp_path / "go-on-1000").touch()
        printed("Batchwell is waiting")
        second.run("ip", "address", "add", f"{MOVED}/24", "dev", "eth0")
        serve(second, MOVED, 1)
        name(IPS[0], MOVED, IPS[2])
        printed("paused at 40000")

        second.run("ip", "address", "add", f"{REPLICA}/24", "dev", "eth0")
        serve(second, REPLICA, 2).wait_until_ready()
        name(IPS[0], MOVED, IPS[2], REPLICA)
        third.run("ip", "link", "set", "eth0", "down")
        (tmp_path / "go-on-40000").touch()
        assert trainer.wait(120) == 0, trainer.output()
        assert "a server is down" in trainer.output()
        assert "reached every part" in trainer.output()

    one_server = connect(address, "large").batches(ROWS, ROW, seed=5)
    expected = [row for _ in range(4) for rows in one_server for row in rows.tolist()]
    assert json.loads((tmp_path / "order.json").read_text()) == expected
