"""Prometheus metrics over HTTP. They are read from the service when scraped, so they add no work to a call."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.registry import Collector

from batchwell.server.serving import listening
from batchwell.server.serving.service import Service
from batchwell.server.terminal import printable

# A trainer that has been silent for longer has ended or paused, and its last rate says nothing about now.
_FRESH_SECONDS = 15
_TRANSPORTS = ("cuda-ipc", "shared-memory", "wire")


@contextlib.asynccontextmanager
async def exporting(service: Service, where: str) -> AsyncIterator[str]:
    """Serve the metrics, and yield their address."""
    address = listening.free_address(where, "--metrics")
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_ServiceCollector(service, asyncio.get_running_loop()))
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:  # another process took the port after the check
        raise listening.cannot_listen(where, "--metrics", error) from None
    try:
        yield str(address._replace(port=server.server_port))
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()


class _ServiceCollector(Collector):
    def __init__(self, service: Service, loop: asyncio.AbstractEventLoop) -> None:
        self._service = service
        self._loop = loop

    def collect(self) -> list[Metric]:
        async def snapshot() -> list[Metric]:  # on the event loop, the only thread that changes the counters
            return list(_metrics(self._service))

        return asyncio.run_coroutine_threadsafe(snapshot(), self._loop).result()


def _metrics(service: Service) -> Iterator[Metric]:
    activity, datasets = service.activity, service.catalog.datasets
    trainers: Counter[tuple[str, ...]] = Counter()
    rates: dict[tuple[str, ...], float] = {}
    for trainer in activity.trainers():
        # Only known labels, so that no report can add a series.
        key = trainer.progress.dataset, trainer.progress.transport
        if trainer.seconds_since_report < _FRESH_SECONDS and key[0] in datasets and key[1] in _TRANSPORTS:
            trainers[key] += 1
            rates[key] = rates.get(key, 0) + trainer.progress.rows_per_second
    rows = {(name,): each.info.rows for name, each in datasets.items()}
    sizes = {(name, copy.label): copy.size for name, each in datasets.items() for copy in each.info.placements}
    parts = {
        (name, f"{part.index}/{part.count}"): part.total_rows
        for name, each in datasets.items()
        if (part := each.description.part)
    }
    sent = {(name,): activity.sent_bytes[name] for name in datasets}

    yield _metric("ready", "1 once the datasets are loaded.", 0 if service.catalog.loading else 1)
    yield _metric("uptime_seconds", "Since the server started.", time.monotonic() - activity.started)
    yield _metric("dataset_rows", "Rows in each dataset.", rows, "dataset")
    yield _metric("whole_dataset_rows", "Rows in all parts, where this server holds one.", parts, "dataset", "part")
    yield _metric("dataset_bytes", "The size of each copy.", sizes, "dataset", "placement")
    yield _metric("trainers", "Streams that took a batch lately.", trainers, "dataset", "transport")
    yield _metric("trainer_rows_per_second", "The sum of their rates.", rates, "dataset", "transport")
    yield _metric("attachments", "Mappings that trainers hold.", service.handover.attached)
    yield _metric("open_streams", "StreamBatches and ReadRows calls in progress.", activity.open_streams)
    yield _metric("array_cache_bytes", "Of the selections and weights that are kept.", service.arrays.nbytes)
    yield _metric("sent_bytes_total", "Of row numbers and tensors.", sent, "dataset")
    yield _metric("calls_total", "Calls that have ended.", activity.calls, "method", "status")


def _metric(name: str, text: str, values: float | Mapping[Any, float], *labels: str) -> Metric:
    name = f"batchwell_{name}"
    metric = Metric(name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge")
    for key, value in (values if isinstance(values, Mapping) else {(): values}).items():
        # The text format escapes only line feeds, and a dataset is named after a file, whose name may hold anything.
        metric.add_sample(name, dict(zip(labels, map(printable, key), strict=True)), float(value))
    return metric
