"""The wire over 1 Gbit/s with a 20 ms round trip, beside plain TCP on the same link. It needs root.

The link joins two network namespaces through TUN devices, and this process delays the packets between them, since
not every kernel has netem.
"""

import contextlib
import fcntl
import functools
import json
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import interleaved, rounded, rows_per_second, show

BITS_A_SECOND = 1e9
ONE_WAY_SECONDS = 0.010
SERVER, TRAINER = "192.0.2.1", "192.0.2.2"
BATCHWELL_PORT, TCP_PORT = 50051, 50052

_MTU = 60_000  # few enough packets for Python to forward
_QUEUE_SECONDS = 0.050
_TRIAL_SECONDS = 3.0
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def measure() -> dict[str, Any]:
    if os.geteuid() or not shutil.which("ip") or not os.path.exists("/dev/net/tun"):
        return {"not measured": "adding delay needs root, iproute2 and /dev/net/tun"}
    with _link() as (server_side, trainer_side):
        module = [sys.executable, "-m", "benchmarks.long_link"]
        with subprocess.Popen([*server_side, *module, "server"], stdin=subprocess.PIPE):
            results: dict[str, Any] = json.loads(subprocess.check_output([*trainer_side, *module, "trainer"]))
    return results


@contextlib.contextmanager
def _link() -> Iterator[list[list[str]]]:
    """Yields the command prefix that runs a program at each end."""
    with contextlib.ExitStack() as stack:
        prefixes, devices = [], []
        for index, (own, peer) in enumerate([(SERVER, TRAINER), (TRAINER, SERVER)]):
            name = f"bwlink{os.getpid()}{index}"
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            devices.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
            stack.callback(os.close, devices[-1])
            fcntl.ioctl(devices[-1], _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
            for command in (
                f"link set {name} netns {name}",
                f"-n {name} address add {own} peer {peer} dev {name}",
                f"-n {name} link set {name} mtu {_MTU} up",
                f"-n {name} link set lo up",
            ):
                subprocess.run(["ip", *command.split()], check=True)
            prefixes.append(["ip", "netns", "exec", name])
        stop = threading.Event()
        for source, target in (devices, devices[::-1]):
            thread = threading.Thread(target=_forward, args=(source, target, stop))
            thread.start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        yield prefixes


def _forward(source: int, target: int, stop: threading.Event) -> None:
    in_flight: deque[tuple[float, bytes]] = deque()
    busy_until = 0.0
    while not stop.is_set():
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(target, in_flight.popleft()[1])
        if select.select([source], [], [], max(in_flight[0][0] - time.monotonic(), 0) if in_flight else 0.1)[0]:
            packet, now = os.read(source, _MTU), time.monotonic()
            if busy_until - now < _QUEUE_SECONDS:  # else the queue is full, and the packet is dropped
                busy_until = max(busy_until, now) + 8 * len(packet) / BITS_A_SECOND
                in_flight.append((busy_until + ONE_WAY_SECONDS, packet))


def _be_server() -> None:
    from batchwell.server import serve
    from benchmarks.workloads import WORKLOADS

    def send_for_ever(listener: socket.socket) -> None:
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
                while True:
                    connection.sendall(bytes(1 << 20))

    threading.Thread(target=send_for_ever, args=[socket.create_server((SERVER, TCP_PORT))], daemon=True).start()
    datasets = {workload.name: workload.arrays() for workload in WORKLOADS}
    with serve(datasets, device="cpu", listen=f"{SERVER}:{BATCHWELL_PORT}", insecure=True):
        sys.stdin.read()


def _be_trainer() -> None:
    import torch

    from batchwell.client import connect
    from benchmarks.workloads import WORKLOADS, as_tensors, check_epoch

    torch.set_num_threads(1)
    results = {}
    for workload in WORKLOADS:
        data = connect(f"{SERVER}:{BATCHWELL_PORT}", workload.name, transport="wire", timeout=120)
        check_epoch("Batchwell", data.batches(workload.batch_size, workload.names), as_tensors(workload.arrays()))
        rates = interleaved({"Batchwell": functools.partial(_batchwell_rate, data, workload), "TCP": _tcp_rate}, 3)
        results[workload.name] = {"MB a second": rates, "over TCP": rates["Batchwell"] / rates["TCP"]}
    print(json.dumps(rounded(results)))


def _batchwell_rate(data: Any, workload: Any) -> float:
    """From a new stream, so that nothing has been fetched ahead of the clock."""
    stream = data.batches(workload.batch_size, workload.names, device="cpu")
    rate = rows_per_second(stream, _TRIAL_SECONDS) * workload.row_bytes / 1e6
    time.sleep(1)  # until what it asked for ahead has left the link
    return rate


def _tcp_rate() -> float:
    buffer = bytearray(1 << 20)
    with socket.create_connection((SERVER, TCP_PORT)) as connection:
        for seconds in (1.0, _TRIAL_SECONDS):  # the first is for slow start
            received, start = 0, time.perf_counter()
            while time.perf_counter() - start < seconds:
                received += connection.recv_into(buffer)
        return received / (time.perf_counter() - start) / 1e6


if __name__ == "__main__":
    {"server": _be_server, "trainer": _be_trainer, "": lambda: show(measure())}["".join(sys.argv[1:])]()
