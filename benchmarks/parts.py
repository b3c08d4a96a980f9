"""Three parts by the wire beside one server by the wire, for each CPU second of the trainer and all servers."""

import contextlib
import functools
import time
from collections.abc import Iterable
from typing import Any

import psutil
import torch

from batchwell.client import connect
from batchwell.server import serve
from benchmarks.harness import cpu_seconds, interleaved, show
from benchmarks.workloads import WORKLOADS, Workload, as_tensors, check_epoch

PARTS = 3


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    return {workload.name: _measure(workload) for workload in WORKLOADS}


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
    rows, start, before = 0, time.perf_counter(), cpu_seconds(processes)
    while time.perf_counter() - start < 1:
        rows += sum(len(batch[0]) for batch in loader)
    time.sleep(0.1)  # work that ran ahead counts, since the next trial gets it for nothing
    return rows / (cpu_seconds(processes) - before)


if __name__ == "__main__":
    show(measure())
