"""Samples a second on one host, beside a bare loop and the loaders that people use."""

import functools
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from batchwell.client import connect
from batchwell.server import serve
from benchmarks.harness import cpu_seconds_per_row, interleaved, rows_per_second, show
from benchmarks.workloads import WORKLOADS, BareLoop, Workload, as_tensors, check_epoch

PAIR = ("Batchwell", "bare loop")


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    return {workload.name: _measure(workload) for workload in WORKLOADS}


def _measure(workload: Workload) -> dict[str, Any]:
    arrays, size = workload.arrays(), workload.batch_size
    tensors = as_tensors(arrays)
    samples = TensorDataset(*tensors)
    with serve({"data": arrays}, device="cpu") as server, tempfile.TemporaryDirectory() as folder:
        loaders: dict[str, Iterable[Any]] = {
            "Batchwell": connect(server.address, transport="shared").batches(size, workload.names, device="cpu"),
            "bare loop": BareLoop(tensors, size),
            "DataLoader": DataLoader(samples, size, shuffle=True),
            "DataLoader, 2 workers": DataLoader(samples, size, shuffle=True, num_workers=2, persistent_workers=True),
            "StatefulDataLoader": StatefulDataLoader(samples, size, shuffle=True),
            "TensorDict memmap": _Memmap(workload, tensors, folder),
            # Not the usual set-up, but the fastest that a DataLoader can be made.
            "DataLoader, BatchSampler": DataLoader(
                samples, batch_size=None, sampler=BatchSampler(RandomSampler(samples), size, drop_last=False)
            ),
        }
        for name, loader in loaders.items():
            check_epoch(name, loader, tensors)
        rates = interleaved({name: functools.partial(rows_per_second, each) for name, each in loaders.items()})
        # This pair is close, so it gets many more turns than the slow loaders leave time for.
        pair = interleaved({name: functools.partial(rows_per_second, loaders[name], 0.5) for name in PAIR}, 15)
        cost = interleaved({name: functools.partial(cpu_seconds_per_row, loaders[name], 5) for name in PAIR}, 3)
    return {
        "samples a second": rates,
        "over the bare loop": pair["Batchwell"] / pair["bare loop"],
        "over the best peer": rates["Batchwell"] / max(rates[name] for name in rates if name not in PAIR),
        "trainer's CPU time a sample, over the bare loop's": cost["Batchwell"] / cost["bare loop"],
    }


class _Memmap:
    def __init__(self, workload: Workload, tensors: list[torch.Tensor], folder: str) -> None:
        self._workload = workload
        self._data = TensorDict(dict(zip(workload.names, tensors, strict=True)), [workload.rows]).memmap(folder)

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for rows in torch.randperm(self._workload.rows).split(self._workload.batch_size):
            batch = self._data[rows]
            yield [batch[name] for name in self._workload.names]


if __name__ == "__main__":
    show(measure())
