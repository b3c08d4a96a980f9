"""The first batch, a resume in mid-epoch and a trainer's private memory, at 100 million rows beside 1 million."""

import functools
import gc
import itertools
import time
from typing import Any

import numpy as np
import psutil

from batchwell.client import ROW, connect
from batchwell.server import serve
from benchmarks.harness import interleaved, show

SIZES = {"1 million": 10**6, "100 million": 10**8}

_seeds = itertools.count()  # so that no order is in the server's cache


def measure() -> dict[str, Any]:
    datasets = {name: {"x": np.resize(np.arange(251, dtype=np.uint8), rows)} for name, rows in SIZES.items()}
    results: dict[str, Any] = {}
    with serve(datasets, device="cpu") as server:
        for label, share in (("first batch", 0), ("resume", 0.5)):
            trials = {name: functools.partial(_milliseconds, server.address, name, share) for name in SIZES}
            times = interleaved(trials, 21)
            results[label] = {"ms": times, "ratio": times["100 million"] / times["1 million"]}
        trials = {name: functools.partial(_private_megabytes, server.address, name) for name in SIZES}
        results["trainer's private MB after 900 batches"] = interleaved(trials, 3)
    return results


def _milliseconds(address: str, name: str, share: float) -> float:
    """From `connect` to holding a batch, with the mapping made afresh."""
    gc.collect()
    start = time.perf_counter()
    data = connect(address, name, transport="shared")
    stream = data.batches(1024, ("x", ROW), seed=next(_seeds), device="cpu")
    if share:
        stream.load_state_dict({**stream.state_dict(), "position": int(len(data) * share)})
    x, rows = next(iter(stream))
    took = time.perf_counter() - start
    assert (x == rows % 251).all()
    return took * 1000


def _private_megabytes(address: str, name: str) -> float:
    batches = iter(connect(address, name, transport="shared").batches(1024, "x", device="cpu"))
    for _ in itertools.islice(batches, 900):
        pass
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


if __name__ == "__main__":
    show(measure())
