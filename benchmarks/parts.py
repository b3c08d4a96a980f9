"""Three parts by the wire beside one server by the wire, for each CPU second of the trainer and the servers together.

It also measures what a call and a connection cost a server, from which docs/cluster.md works out a large cluster.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import psutil
import torch

from batchwell.client import connect
from batchwell.client.link.endpoint import Endpoint
from batchwell.protocol.description import Description
from batchwell.server import serve
from benchmarks.harness import interleaved, show
from benchmarks.workloads import SMALL_IMAGES, WORKLOADS, Workload, as_tensors, check_epoch

PARTS = 3
CONNECTIONS = 200


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    return {**{workload.name: _measure(workload) for workload in WORKLOADS}, "one server's costs": _costs()}


def _measure(workload: Workload) -> dict[str, float]:
    arrays, trials = workload.arrays(), {}
    with contextlib.ExitStack() as stack:
        for name, parts in {"one server": [None], "parts": [f"{index}/{PARTS}" for index in range(PARTS)]}.items():
            servers = [stack.enter_context(serve({"data": arrays}, device="cpu", part=part)) for part in parts]
            data = connect([server.address for server in servers], transport="wire")
            loader = data.batches(workload.batch_size, workload.names, device="cpu")
            check_epoch(name, loader, as_tensors(arrays))
            trials[name] = functools.partial(_rows_per_cpu_second, loader)
        rates = interleaved(trials, 9)
    megabytes = {f"{name}, MB a CPU second": rate * workload.row_bytes / 1e6 for name, rate in rates.items()}
    return {**megabytes, "ratio": rates["parts"] / rates["one server"]}


def _rows_per_cpu_second(loader: Iterable[Any]) -> float:
    processes = [psutil.Process(), *psutil.Process().children()]
    rows, start, before = 0, time.perf_counter(), _cpu_seconds(processes)
    while time.perf_counter() - start < 1:
        rows += sum(len(batch[0]) for batch in loader)
    time.sleep(0.1)  # work that ran ahead counts, since the next trial gets it for nothing
    return rows / (_cpu_seconds(processes) - before)


def _costs() -> dict[str, float]:
    with serve({"data": SMALL_IMAGES.arrays()}, device="cpu", part=f"0/{PARTS}") as server:
        processes, endpoint = psutil.Process().children(), Endpoint(server.address)
        part = Description.from_proto(endpoint.list_datasets().datasets[0])

        def reading(size: int) -> Callable[[], object]:
            rows = np.random.default_rng(0).integers(part.schema.rows, size=size // SMALL_IMAGES.row_bytes + 1)
            return functools.partial(endpoint.read_rows, part.ref, part.schema.fields, rows)

        def milliseconds(call: Callable[[], object], count: int) -> float:
            before = _cpu_seconds(processes)
            for _ in range(count):
                call()
            return (_cpu_seconds(processes) - before) / count * 1000

        calls = {
            "ListDatasets": (endpoint.list_datasets, 1000),
            "ReadRows of one row": (reading(0), 1000),
            "ReadRows of 512 KiB": (reading(512 << 10), 500),
            "ReadRows of 8 MiB": (reading(8 << 20), 50),
        }
        costs = interleaved({name: functools.partial(milliseconds, *each) for name, each in calls.items()})
        return {
            **{f"CPU ms, {name}": cost for name, cost in costs.items()},
            "kB a connection": statistics.mean(_bytes_a_connection(server.address, processes, part)) / 1000,
        }


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


if __name__ == "__main__":
    show(measure())
