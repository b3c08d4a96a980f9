"""The time that a trainer waits for data, as a share of a step that keeps one core busy."""

import functools
import time
from collections.abc import Iterable
from typing import Any

import torch

from batchwell.client import connect
from batchwell.server import serve
from benchmarks.harness import interleaved, show
from benchmarks.workloads import PANSHARPENING, WORKLOADS, as_tensors, check_epoch


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    results = {}
    for workload in WORKLOADS:
        arrays = workload.arrays()
        with serve({"data": arrays}, device="cpu") as server:
            trials = {}
            for transport in ("shared", "wire"):
                data = connect(server.address, transport=transport)
                stream = data.batches(workload.batch_size, workload.names, device="cpu")
                check_epoch(transport, stream, as_tensors(arrays))
                step = 0.020 if workload is PANSHARPENING and transport == "wire" else 0.005
                trials[f"{stream.transport}, {step * 1000:g} ms step"] = functools.partial(_waited, stream, step)
            results[workload.name] = interleaved(trials, 7)
    return results


def _waited(loader: Iterable[Any], step_seconds: float) -> float:
    """Over two epochs, timed from outside the stream."""
    weights, stepping, start = torch.rand(128, 128), 0.0, time.perf_counter()
    for _ in range(2):
        for _batch in loader:
            began = time.perf_counter()
            while (took := time.perf_counter() - began) < step_seconds:
                weights @ weights
            stepping += took
    return (time.perf_counter() - start - stepping) / stepping


if __name__ == "__main__":
    show(measure())
