"""One of 64 parts' servers, called as 1,024 trainers would call it. docs/cluster.md works out a cluster from this.

Each caller has a connection of its own and keeps two calls open, as a trainer does. It drops what it receives.
"""

import asyncio
import resource
import time
from collections import Counter
from typing import Any

import grpc
import numpy as np
import psutil

from batchwell.client.gather.wire import RUN_BYTES
from batchwell.protocol.calls import SERVICE
from batchwell.server import serve
from batchwell.v1 import batchwell_pb2 as pb
from benchmarks.harness import cpu_seconds, interleaved, show
from benchmarks.workloads import SMALL_IMAGES

SERVERS, TRAINERS, OPEN_CALLS = 64, 1024, 2
SECONDS = 3
_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


def measure() -> dict[str, Any]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rows = np.random.default_rng(0).integers(SMALL_IMAGES.rows, size=RUN_BYTES // SERVERS // SMALL_IMAGES.row_bytes)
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
