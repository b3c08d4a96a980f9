"""Faults around a server: cleaners, damaged files, scarce descriptors, taken ports and odd names."""

import asyncio
import contextlib
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import threading
import time

import grpc
import numpy as np
import psutil
import pytest

from batchwell.client import BatchwellError, ServerUnavailable, connect
from batchwell.protocol import handles
from batchwell.server.serving import cache_file, gatherers
from batchwell.server.serving.catalog import Served
from batchwell.v1 import batchwell_pb2 as pb
from batchwell.v1.batchwell_pb2_grpc import BatchwellServiceStub
from tests.server.serving.support import batchwell, metrics_text, noise, open_channel, patched, refused, scrape
from tests.server.storage.datasets import spec_of, stored
from tests.support import ServerProcess, eventually, free_address, numbered

OWN_CONNECTION = ("grpc.use_local_subchannel_pool", 1)


@pytest.fixture
def small_source(tmp_path):
    np.savez(tmp_path / "small.npz", **numbered(1000))
    return tmp_path / "small.npz", "--device", "cpu"


def attach(stub):
    """Take a descriptor as a trainer does, and return the connection that stays open."""
    offer = stub.Attach(pb.AttachRequest(location=pb.LOCATION_HOST), timeout=30)
    connection, descriptor = handles.redeem(offer.socket_dir, offer.socket_name, offer.ticket)
    os.close(descriptor)
    return connection


def test_unused_weights_are_dropped_and_sent_again(small_source):
    command = patched("from batchwell.protocol import limits; limits.ARRAY_IDLE_SECONDS = 2")
    with ServerProcess(*small_source, "--metrics", "127.0.0.1:0", command=command) as server:
        data = connect(server.address, transport="wire")

        def draw():
            return next(iter(data.batches(1000, "y", weights=np.arange(1000.0)))).tolist()

        def uploads():
            return scrape(server)["batchwell_calls_total", "PutArray", "OK"]

        first, before, began = draw(), uploads(), time.monotonic()
        while time.monotonic() - began < 2.5:
            assert draw() == first
        assert uploads() <= before + 1  # the first stream may have sent them for two epochs at once
        before = uploads()
        assert scrape(server)["batchwell_array_cache_bytes",] > 8000
        eventually(lambda: scrape(server)["batchwell_array_cache_bytes",] == 0)
        assert (draw(), uploads() > before) == (first, True)


def test_the_socket_is_made_again_after_a_cleaner_and_attached_trainers_stay(small_source, tmp_path):
    folder = tmp_path / "temporary" / "sockets"
    with ServerProcess(*small_source, "--socket-dir", folder) as server, open_channel(server.address) as channel:
        stub = BatchwellServiceStub(channel)
        with attach(stub) as earlier:
            for clean in (lambda: shutil.rmtree(folder.parent), lambda: next(folder.iterdir()).unlink()):
                clean()
                attach(stub).close()
            with pytest.raises(BlockingIOError):
                earlier.recv(1, socket.MSG_DONTWAIT)
        assert connect(server.address, transport="shared").read("y").tolist() == list(range(1000))
        assert (server.stop(), list(folder.iterdir()), noise(server)) == (0, [], [])


def wait_until_idle(pid):
    def is_idle():
        threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
        return psutil.Process(pid).cpu_percent(0.5) == 0 and all(each.status() == "sleeping" for each in threads)

    eventually(is_idle)


def test_a_cache_file_cut_short_in_mid_stream_is_named_and_the_server_goes_on(source, small_source, tmp_path):
    cache = tmp_path / "cache"
    with (
        ServerProcess(source[0], small_source[0], "--device", "disk", "--cache-dir", cache) as server,
        open_channel(server.address) as channel,
    ):
        stub, entry = BatchwellServiceStub(channel), max(cache.iterdir(), key=os.path.getsize)
        request = pb.StreamBatchesRequest(dataset={"name": "numbers"}, batch_size=1000, shuffle=True, fields=["x", "y"])
        streams = [stub.StreamBatches(request, timeout=60) for _ in range(4)]
        for stream in streams:
            next(stream)
        wait_until_idle(server.process.pid)  # a cut in the very middle of a gather cannot be survived
        entry.chmod(0o600)
        os.truncate(entry, 1000)
        for stream in streams:
            with refused("INTERNAL", str(entry)):
                list(stream)
        for transport in ("wire", "shared"):
            with pytest.raises(BatchwellError, match=f"{re.escape(str(entry))}.* cut short"):
                connect(server.address, "numbers", transport=transport).read("y")
        assert connect(server.address, "small", transport="wire").read("y").tolist() == list(range(1000))
        assert re.search(f"ERROR .*{entry.name}", server.stderr)


def test_rows_are_taken_from_a_cache_file_until_it_is_cut(tmp_path):
    arrays = {"x": numbered(3000)["x"]}
    rows, out = np.random.default_rng(0).permutation(3000), np.empty((3000, 8), np.uint8)
    with stored([spec_of(arrays)], device="disk", cache_dir=tmp_path) as [dataset]:
        segment = Served(dataset).segment
        segment.take("x", rows, out, skip=4)
        assert np.array_equal(out.view(np.float32), arrays["x"][rows, 1:3])
        for size in (arrays["x"].nbytes - 10, 5000, 0):  # the first leaves every page in place
            os.truncate(f"/proc/self/fd/{dataset.descriptors[0]}", size)
            with pytest.raises(cache_file.Refusal, match=f"cut short.* to {size:,} of"):
                segment.take("x", rows, out, skip=4)


@pytest.mark.parametrize(("cores", "device", "on_loop"), [(2, "cpu", True), (8, "cpu", False), (2, "disk", False)])
def test_frames_are_made_on_the_loop_only_from_memory_on_a_small_machine(tmp_path, monkeypatch, cores, device, on_loop):
    monkeypatch.setattr(gatherers, "CORES", cores)
    with (
        stored([spec_of(numbered(5))], device=device, cache_dir=tmp_path) as [dataset],
        contextlib.closing(gatherers.Gatherers()) as pool,
    ):
        thread, *_ = asyncio.run(pool.next_frames(Served(dataset), iter(threading.current_thread, None)))
    assert (thread is threading.current_thread()) == on_loop


def test_out_of_descriptors_it_refuses_new_trainers_serves_the_others_and_recovers(small_source):
    with ServerProcess(*small_source) as server, contextlib.ExitStack() as crowd:
        limit = psutil.Process(server.process.pid).num_fds() + 50
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
        earlier = connect(server.address, transport="wire")
        assert len(earlier.read("y")) == 1000

        def add_trainers():
            for _ in range(50):
                channel = crowd.enter_context(open_channel(server.address, OWN_CONNECTION))
                crowd.enter_context(attach(BatchwellServiceStub(channel)))

        with refused("RESOURCE_EXHAUSTED", "out of file descriptors"):
            add_trainers()
        # By the same address it would share the earlier trainer's connection, and free that descriptor by its retry.
        host, port = server.address.split(":")
        with pytest.raises(ServerUnavailable, match=r"out of file descriptors.*ulimit -n"):
            connect(f"localhost:{port}", timeout=0)
        assert len(earlier.read("y")) == 1000

        # Connections that never call take the reserve too.
        for _ in range(60):
            crowd.enter_context(socket.create_connection((host, int(port))))
        eventually(lambda: psutil.Process(server.process.pid).num_fds() == limit)
        assert len(earlier.read("y")) == 1000

        crowd.close()
        with open_channel(server.address, OWN_CONNECTION) as channel:
            grpc.channel_ready_future(channel).result(30)
        assert len(connect(server.address, transport="shared", timeout=30).read("y")) == 1000
        assert ("out of file descriptors" in server.stderr, noise(server)) == (True, [])


@pytest.mark.parametrize("option", ["--listen", "--metrics"])
def test_a_port_taken_just_after_its_check_is_reported_plainly(small_source, option):
    command = patched(f"""
        import socket
        from batchwell.server.serving import listening

        def lose_the_race(text, option, check=listening.free_address):
            address = check(text, option)
            if option == {option!r}:
                listening.rival = socket.create_server(address)
            return address

        listening.free_address = lose_the_race
    """)
    arguments = ["serve", *small_source, "--listen", "127.0.0.1:0", option, free_address()]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=60)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, "the port is in use" in message, option in message) == (1, True, True)


@pytest.mark.parametrize("log_format", ["plain", "json"])
def test_control_characters_in_names_stay_text(tmp_path, log_format):
    odd = "a\x1b[2J\r\nforged\x07\x7f\x9b\u2028\u202e"
    np.savez(tmp_path / f"{odd}.npz", **numbered(10))
    arguments = "--device", "disk", "--cache-dir", tmp_path / odd, "--log-format", log_format
    with (
        ServerProcess(tmp_path / f"{odd}.npz", *arguments, "--metrics", "127.0.0.1:0") as server,
        open_channel(server.address) as channel,
    ):
        stub = BatchwellServiceStub(channel)
        name = stub.ListDatasets(pb.ListDatasetsRequest()).datasets[0].name
        for transport in (odd, "wire"):
            progress = {"id": transport, "host": odd, "dataset": name, "transport": transport}
            stub.ReportProgress(pb.ReportProgressRequest(progress=progress))
        with refused("FAILED_PRECONDITION"):
            stub.Attach(pb.AttachRequest(dataset={"name": name, "fingerprint": odd}))
        outputs = [metrics_text(server), server.stderr, server.stdout]
        if log_format == "plain":
            outputs += [batchwell(*command, server.address).stdout for command in (["status"], ["status", "--json"])]
            assert json.loads(outputs[-1])["trainers"][0]["host"] == odd
    assert all("forged" in output for output in outputs[:2] + outputs[3:])
    for line in "".join(outputs).split("\n"):
        assert line.isprintable()
        assert not line.lstrip().startswith("forged")
