"""Several trainers of a small ResNet on one GPU: fed by Batchwell, by TensorSocket, and by a DataLoader each."""

import contextlib
import functools
import importlib.util
import itertools
import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from batchwell.client import connect
from batchwell.server import serve
from benchmarks.harness import interleaved
from benchmarks.workloads import SMALL_IMAGES, as_tensors

_WARM_UP_STEPS = 10
_SECONDS = 5
_PATIENCE_SECONDS = 300
# TensorSocket listens on all interfaces, so it runs in a network namespace that has only loopback.
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


@dataclass(frozen=True)
class Moved:
    loader: Iterable[Any]
    device: torch.device

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for batch in self.loader:
            yield [tensor.to(self.device, non_blocking=True) for tensor in batch]


def measure(device: torch.device, counts: Iterable[int]) -> dict[str, Any]:
    """Total samples a second for each number of trainers."""
    results: dict[str, Any] = {}
    trials: dict[str, Callable[[int], float]] = {
        "Batchwell": functools.partial(_by_batchwell, device),
        "separate DataLoaders": functools.partial(_total_rate, _data_loader, device),
    }
    if not importlib.util.find_spec("tensorsocket"):
        results["TensorSocket"] = "not measured: it is not installed"
    elif subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode:
        results["TensorSocket"] = "not measured: no network namespace can be made for it"
    else:
        trials["TensorSocket"] = lambda count: json.loads(
            subprocess.check_output([*_ISOLATED, sys.executable, "-m", __name__, str(device), str(count)]).splitlines()[
                -1
            ]
        )
    for count in counts:
        runs = 3 if device.type == "cuda" else 1
        results[f"{count} trainers"] = interleaved({k: functools.partial(v, count) for k, v in trials.items()}, runs)
    return results


def _by_batchwell(device: torch.device, count: int) -> float:
    with serve({"data": SMALL_IMAGES.arrays()}, device=str(device)) as server:
        return _total_rate(functools.partial(_stream, server.address, device), device, count)


def _by_tensorsocket(device: torch.device, count: int) -> float:
    producer = multiprocessing.get_context("spawn").Process(target=_produce)
    producer.start()
    try:
        return _total_rate(_consumer, device, count)
    finally:
        producer.kill()


def _stream(address: str, device: torch.device) -> Iterable[Any]:
    return connect(address, transport="shared").batches(SMALL_IMAGES.batch_size, SMALL_IMAGES.names, device=device)


def _data_loader(workers: int = 2, pin: bool = True) -> Iterable[Any]:
    return DataLoader(
        TensorDataset(*as_tensors(SMALL_IMAGES.arrays())),
        SMALL_IMAGES.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=True,
        pin_memory=pin and torch.cuda.is_available(),
        multiprocessing_context="fork",
    )


def _produce() -> None:
    from tensorsocket import TensorProducer

    producer = TensorProducer(_data_loader(workers=8, pin=False))
    while True:
        for _ in producer:
            pass


def _consumer() -> Iterable[Any]:
    from tensorsocket import TensorConsumer

    consumer: Iterable[Any] = TensorConsumer(batch_size=SMALL_IMAGES.batch_size)
    return consumer


def _total_rate(make_loader: Callable[[], Iterable[Any]], device: torch.device, count: int) -> float:
    context = multiprocessing.get_context("spawn")
    warm, rates = context.Value("i", 0), context.Queue()
    trainers = [context.Process(target=_train, args=(make_loader, device, count, warm, rates)) for _ in range(count)]
    with contextlib.ExitStack() as stack:
        for trainer in trainers:
            trainer.start()
            stack.callback(trainer.join)
            stack.callback(trainer.kill)
        return float(sum(rates.get(timeout=_PATIENCE_SECONDS) for _ in trainers))


def _train(make_loader: Callable[[], Iterable[Any]], device: torch.device, count: int, warm: Any, rates: Any) -> None:
    """Trains from start to end, never pausing, since a shared loader would wait for a trainer that did."""
    torch.set_num_threads(1)
    steps = _steps(Moved(make_loader(), device), device)
    finish = torch.get_device_module(device).synchronize
    for _ in itertools.islice(steps, _WARM_UP_STEPS):
        pass
    with warm.get_lock():
        warm.value += 1
    while warm.value < count:
        next(steps)
    finish()
    rows, start = 0, time.perf_counter()
    while time.perf_counter() - start < _SECONDS:
        rows += next(steps)
    finish()
    rates.put(rows / (time.perf_counter() - start))
    for _ in steps:
        pass


def _steps(loader: Iterable[Any], device: torch.device) -> Iterator[int]:
    width = 32 if device.type == "cuda" else 2
    stages = [_Residual(width * 2**stage) for stage in range(3)]
    model = nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1), *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 10)
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    source = as_tensors(SMALL_IMAGES.arrays())[0]
    for step, (images, rows) in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
        if step < _WARM_UP_STEPS:
            assert torch.equal(images.cpu(), source[rows.cpu()]), "the loader delivered wrong values"
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images / 255), rows % 10).backward()
        optimizer.step()
        yield len(rows)


class _Residual(nn.Module):
    """Halves the resolution and doubles the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shortcut = nn.Conv2d(channels, 2 * channels, 1, stride=2)
        self.body = nn.Sequential(
            nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1),
            nn.BatchNorm2d(2 * channels),
            nn.ReLU(),
            nn.Conv2d(2 * channels, 2 * channels, 3, padding=1),
            nn.BatchNorm2d(2 * channels),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


if __name__ == "__main__":
    print(_by_tensorsocket(torch.device(sys.argv[1]), int(sys.argv[2])))
