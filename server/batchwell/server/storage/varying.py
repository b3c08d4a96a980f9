"""Storing a field whose samples vary in size: its offsets, and its values in the order served."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.schema import VaryingSpec
from batchwell.server.formats.tiles import Region, tiles
from batchwell.server.planning.extents import Extents, Integers
from batchwell.server.storage.sink import Sink

_SHORT_SAMPLE_BYTES = 8 << 10  # on average
_MOST_HELD_BYTES = 512 << 20


def store_extents(spec: VaryingSpec, extents: Extents, sink: Sink) -> None:
    for column, values in ((spec.offsets, extents.offsets), (spec.sizes, extents.sizes)):
        if column and values is not None:
            for region in tiles(values.shape, values.itemsize):
                with sink.block(column.name, region) as block:
                    block[...] = values[region]


class ScatteringSink:
    """Takes values in their files' order, and stores each sample that has `wanted` values at its served row.

    A store has a fixed cost of many microseconds, so a field of short samples is put in order in memory first.
    """

    def __init__(self, sink: Sink, extents: Extents, order: Integers, dtype: np.dtype[Any], wanted: range) -> None:
        self._sink, self._dtype = sink, dtype
        self._offsets = extents.source_offsets
        rows = _samples_with(extents.offsets, wanted.start, wanted.stop)
        offsets = extents.offsets[rows.start : rows.stop + 1]
        self._targets = np.full(len(self._offsets) - 1, -1)  # where each sample starts, if it has values to store
        self._targets[order[rows]] = np.where(np.diff(offsets) > 0, offsets[:-1], -1)
        self._start, count = int(offsets[0]), int(offsets[-1] - offsets[0])
        is_held = count * dtype.itemsize <= min(len(offsets) * _SHORT_SAMPLE_BYTES, _MOST_HELD_BYTES)
        self._held = np.empty(count, dtype) if is_held else None
        self._lacking = count
        self._lock = threading.Lock()

    def wants(self, start: int, stop: int) -> bool:
        return bool((self._targets[_samples_with(self._offsets, start, stop)] >= 0).any())

    @contextmanager
    def block(self, name: str, region: Region) -> Iterator[NDArray[Any]]:
        start, stop = region[0].start, region[0].stop
        values = np.empty(stop - start, self._dtype)
        yield values
        rows = _samples_with(self._offsets, start, stop)
        offsets = self._offsets[rows.start : rows.stop + 1]
        lows, highs = offsets[:-1].clip(min=start), offsets[1:].clip(max=stop)
        kept = (self._targets[rows] >= 0) & (highs > lows)
        if not kept.any():
            return
        targets = self._targets[rows] - self._start + lows - offsets[:-1]
        for low, high, target in zip(lows[kept].tolist(), highs[kept].tolist(), targets[kept].tolist(), strict=True):
            if self._held is None:
                self._store(name, target, values[low - start : high - start])
            else:
                self._held[target : target + high - low] = values[low - start : high - start]
        with self._lock:
            self._lacking -= int((highs - lows)[kept].sum())
            is_complete = not self._lacking
        if is_complete and self._held is not None:
            for (part,) in tiles(self._held.shape, self._held.itemsize):
                self._store(name, part.start, self._held[part])
            self._held = None

    def _store(self, name: str, start: int, values: NDArray[Any]) -> None:
        start += self._start
        with self._sink.block(name, (slice(start, start + len(values)),)) as block:
            block[...] = values


def _samples_with(offsets: Integers, start: int, stop: int) -> slice:
    """The samples that have any of these values."""
    first = int(offsets.searchsorted(start, "right")) - 1
    return slice(first, int(offsets.searchsorted(stop)) if stop > start else first)
