"""Each end of a cluster of 64 parts and 1,024 trainers, by the wire. docs/deployment.md works out the whole from this.

The server's callers each have a connection of their own and keep two calls open, as a trainer does, but drop what they
receive. The trainer is a real one, of 64 real servers.
"""

import asyncio
import contextlib
import functools
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import psutil
import torch

from batchwell.client import connect
from batchwell.client.gather.parts import task_bytes_for
from batchwell.protocol.calls import SERVICE
from batchwell.server import serve
from batchwell.v1 import batchwell_pb2 as pb
from benchmarks.harness import cpu_seconds, cpu_seconds_per_row, interleaved, show
from benchmarks.workloads import SMALL_IMAGES, as_tensors, check_epoch

SERVERS, TRAINERS, OPEN_CALLS = 64, 1024, 2
SECONDS = 3
_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


def measure() -> dict[str, Any]:
    return {"a trainer of 64 parts": _trainer(), "a server of 1,024 trainers": _server()}


def _trainer() -> dict[str, Any]:
    torch.set_num_threads(1)
    arrays = SMALL_IMAGES.arrays()

    def megabytes_a_cpu_second(loader: Any) -> float:
        return SMALL_IMAGES.row_bytes / 1e6 / cpu_seconds_per_row(loader, 10)

    with contextlib.ExitStack() as stack:
        np.savez(path := Path(stack.enter_context(tempfile.TemporaryDirectory()), "data.npz"), **arrays)
        whole, *parts = (
            stack.enter_context(serve({"data": path}, device="cpu", part=part)).address
            for part in [None, *(f"{index}/{SERVERS}" for index in range(SERVERS))]
        )
        start = time.perf_counter()
        datasets = {"64 parts": connect(parts, transport="wire")}
        seconds = time.perf_counter() - start
        datasets["one server"], trials = connect(whole, transport="wire"), {}
        for name, data in datasets.items():
            loader = data.batches(SMALL_IMAGES.batch_size, SMALL_IMAGES.names, device="cpu")
            check_epoch(name, loader, as_tensors(arrays))
            trials[name] = functools.partial(megabytes_a_cpu_second, loader)
        return {"seconds to connect": seconds, "MB a CPU second": interleaved(trials, 3)}


def _server() -> dict[str, Any]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    call_rows = task_bytes_for(SERVERS) // SERVERS // SMALL_IMAGES.row_bytes
    rows = np.random.default_rng(0).integers(SMALL_IMAGES.rows, size=call_rows)
    read = pb.ReadRowsRequest(rows=rows.tolist(), fields=SMALL_IMAGES.names).SerializeToString()
    with serve({"data": SMALL_IMAGES.arrays()}, device="cpu") as server, asyncio.Runner() as runner:
        processes = psutil.Process().children()

        def memory() -> float:
            return sum(each.memory_full_info().uss for each in processes) / 1e6

        async def connected() -> list[grpc.aio.Channel]:
            channels = [grpc.aio.insecure_channel(server.address, _OPTIONS) for _ in range(TRAINERS)]
            for channel in channels:
                await channel.channel_ready()
            return channels

        outcomes: Counter[str] = Counter()

        def calls_a_cpu_second(channels: list[grpc.aio.Channel], method: str, request: bytes) -> float:
            before = cpu_seconds(processes)
            ended = runner.run(_call_from_all(channels, method, request))
            outcomes.update(ended if method == "ReadRows" and len(channels) == TRAINERS else ())
            return ended["OK"] / (cpu_seconds(processes) - before)

        idle = memory()
        channels = runner.run(connected())
        with_connections = memory()
        rates = interleaved(
            {
                "ReadRows, 16 trainers": lambda: calls_a_cpu_second(channels[:16], "ReadRows", read),
                "ReadRows, 1,024 trainers": lambda: calls_a_cpu_second(channels, "ReadRows", read),
                "ListDatasets": lambda: calls_a_cpu_second(channels, "ListDatasets", b""),
            },
            3,
        )
        return {
            "kB a call": len(rows) * SMALL_IMAGES.row_bytes / 1000,
            "calls a CPU second": rates,
            "calls of 1,024 trainers": dict(outcomes),
            "MB for 1,024 idle connections": with_connections - idle,
            "MB after their calls": memory() - idle,
        }


async def _call_from_all(channels: list[grpc.aio.Channel], method: str, request: bytes) -> Counter[str]:
    """How many calls ended with each status."""
    ended: Counter[str] = Counter()
    deadline = time.monotonic() + SECONDS

    async def keep_calling(channel: grpc.aio.Channel) -> None:
        start = channel.unary_stream(f"/{SERVICE}/{method}")
        while time.monotonic() < deadline:
            try:
                async for _ in start(request):
                    pass
                ended["OK"] += 1
            except grpc.aio.AioRpcError as error:
                ended[error.code().name] += 1

    await asyncio.gather(*map(keep_calling, channels * OPEN_CALLS))
    return ended


if __name__ == "__main__":
    show(measure())
