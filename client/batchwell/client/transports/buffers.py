"""Host memory for blocks, used again once the trainer has dropped every tensor that views it."""

import weakref
from collections import deque

import numpy as np

from batchwell.protocol.segments import Bytes

_SMALLEST_KEPT_BYTES = 64 << 10  # malloc keeps smaller ones itself
_MOST_IDLE_BYTES = 48 << 20


class Buffers:
    """A fresh large allocation faults page by page, which costs more than filling it.

    Safe on any thread, and inside a finalizer, since it takes no lock: it relies on deque's atomic operations.
    """

    def __init__(self) -> None:
        self._idle: dict[int, deque[Bytes]] = {}

    def allocate(self, rows: int, row_bytes: int) -> Bytes:
        size = rows * row_bytes
        if size < _SMALLEST_KEPT_BYTES:
            return np.empty((rows, row_bytes), np.uint8)
        try:
            memory = self._idle[size].pop()  # the latest, which is the likeliest to be in cache
        except (KeyError, IndexError):
            memory = np.empty(size, np.uint8)
        # Every view keeps the loan alive, and not just the memory, because a memoryview stands between the two.
        loan = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(loan, _give_back, weakref.ref(self), memory).atexit = False
        return loan.reshape(rows, row_bytes)

    def _keep(self, memory: Bytes) -> None:
        idle = self._idle.setdefault(memory.size, deque())
        if len(idle) < 2 or sum(size * len(each) for size, each in self._idle.copy().items()) < _MOST_IDLE_BYTES:
            idle.append(memory)


def _give_back(buffers: weakref.ref[Buffers], memory: Bytes) -> None:
    if found := buffers():
        found._keep(memory)
