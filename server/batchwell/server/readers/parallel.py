"""Spreading a load over the cores, on threads, so that it is safe inside any process."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")

# Each thread may hold a few blocks, so their number bounds a load's memory.
_MOST_THREADS = 32
CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MOST_THREADS)

_spare_cores = threading.Semaphore(CORES - 1)


def in_parallel(work: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `work` on every item, here and on whichever cores are or become idle. Calls may nest.

    Items are drawn lazily, by one thread at a time. The first exception stops the drawing, and is raised
    once no call is running any more.
    """
    pending = iter(items)
    lock = threading.Lock()
    helpers: list[threading.Thread] = []
    failures: list[BaseException] = []
    ahead: list[Item] = []

    def draw() -> list[Item]:
        """The next item, if any. A helper is started only if another item waits behind it."""
        with lock:
            while len(ahead) < 2 and (drawn := [item for _, item in zip([0], pending, strict=False)]):
                ahead.extend(drawn)
            if len(ahead) == 2 and _spare_cores.acquire(blocking=False):
                helper = threading.Thread(target=assist, name="batchwell-read")
                helper.start()
                helpers.append(helper)
            return [ahead.pop(0)] if ahead else []

    def drain() -> None:
        try:
            while not failures and (drawn := draw()):
                work(drawn.pop())
        except BaseException as error:
            failures.append(error)

    def assist() -> None:
        drain()
        _spare_cores.release()

    drain()
    if helpers:
        _spare_cores.release()  # this core is idle while it waits, and a nested call can use it
        try:
            for helper in helpers:
                helper.join()
        finally:
            _spare_cores.acquire()
    del assist  # these functions refer to each other, which would keep the caller's arrays alive
    if failures:
        raise failures[0]
