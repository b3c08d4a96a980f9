"""The GPU rows: `python -m benchmarks.gpu`, from a checkout. With `--rehearse` the same code runs on the CPU."""

import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from batchwell.client import connect
from batchwell.server import serve
from benchmarks import gpu_sharing
from benchmarks.harness import interleaved, rows_per_second, show
from benchmarks.workloads import SMALL_IMAGES, WORKLOADS, Workload, as_tensors, check_epoch


def measure(rehearse: bool = False) -> dict[str, Any]:
    if not (rehearse or torch.cuda.is_available()):
        return {"not measured": "there is no GPU"}
    torch.set_num_threads(1)
    device = torch.device("cpu" if rehearse else "cuda:0")
    return {
        "card": "none: a rehearsal, whose figures mean nothing" if rehearse else torch.cuda.get_device_name(device),
        **{workload.name: _one_trainer(workload, device) for workload in WORKLOADS},
        "several trainers": gpu_sharing.measure(device, (2,) if rehearse else (1, 2, 4, 8)),
    }


def _one_trainer(workload: Workload, device: torch.device) -> dict[str, Any]:
    arrays, size = workload.arrays(), workload.batch_size
    tensors = as_tensors(arrays)
    with serve({"data": arrays}, device=str(device)) as server:
        stream = connect(server.address, transport="shared").batches(size, workload.names, device=device)
        loaders = {"Batchwell": stream, "resident loop": _Resident([each.to(device) for each in tensors], size)}
        if workload is SMALL_IMAGES:
            loaders["DataLoader"] = gpu_sharing.Moved(
                DataLoader(
                    TensorDataset(*tensors),
                    size,
                    shuffle=True,
                    num_workers=8,
                    persistent_workers=True,
                    pin_memory=device.type == "cuda",
                ),
                device,
            )
        for name, loader in loaders.items():
            check_epoch(name, loader, tensors)
        finish = torch.get_device_module(device).synchronize
        rates = interleaved(
            {name: functools.partial(rows_per_second, each, 1, finish) for name, each in loaders.items()}
        )
        ratios = {f"over the {name}": rates["Batchwell"] / rate for name, rate in rates.items() if name != "Batchwell"}
        return {"transport": stream.transport, "samples a second": rates, **ratios}


@dataclass(frozen=True)
class _Resident:
    tensors: Sequence[torch.Tensor]
    batch_size: int

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        order = torch.randperm(len(self.tensors[0]), device=self.tensors[0].device)
        for start in range(0, len(order), self.batch_size):
            rows = order[start : start + self.batch_size]
            yield [tensor[rows] for tensor in self.tensors]


if __name__ == "__main__":
    show(measure("--rehearse" in sys.argv))
