"""Where a stream's frames are made: on threads, or where that cannot pay, on the event loop."""

import asyncio
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from batchwell.protocol.description import Location
from batchwell.server.parallel import CORES
from batchwell.server.serving.catalog import Served

_MOST_THREADS = 16
_FRAMES_AT_ONCE = 3  # handing one frame between threads costs about as much as gathering it


class Gatherers:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(max(CORES, 2), _MOST_THREADS), "batchwell-gather")

    async def next_frames(self, dataset: Served, frames: Iterator[bytes]) -> list[bytes]:
        """Only a few, so that a stalled trainer holds little and no thread, and a greedy one queues behind the rest."""
        # With no core to spare, a frame is best sent from the cache in which it was made. A disk or a GPU could
        # keep the loop waiting.
        if CORES <= 2 and dataset.description.placements[0].location is Location.HOST:
            return list(itertools.islice(frames, 1))
        some = itertools.islice(frames, _FRAMES_AT_ONCE)
        return await asyncio.get_running_loop().run_in_executor(self._threads, list, some)

    def close(self) -> None:
        self._threads.shutdown()
