"""Taking a reader's blocks, by field and index, to their bytes in a draft."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.errors import BatchwellError
from batchwell.protocol.schema import Schema
from batchwell.server.plan import Plan
from batchwell.server.storage.draft import Draft, Region

Progress = Callable[[str, int, int], None]


class Meter:
    """Counts a dataset's bytes from any thread, and reports them in order. A report may raise, to cancel."""

    def __init__(self, name: str, schema: Schema, progress: Progress | None) -> None:
        self.total = schema.rows * sum(field.row_bytes for field in schema.fields)
        self.done = 0
        self._name = name
        self._progress = progress
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count
            if self._progress:
                self._progress(self._name, min(self.done, self.total), self.total)


def load(plan: Plan, draft: Draft, meter: Meter) -> None:
    plan.load(_Sink(plan.schema, draft, meter))
    if meter.done < meter.total:  # the rest would be served as zeros, or as a GPU's leftovers
        raise BatchwellError(
            f"Reading {plan.name!r} gave {meter.done:,} of its {meter.total:,} bytes. "
            "If its files did not change meanwhile, this is a fault in batchwell."
        )


class _Sink:
    def __init__(self, schema: Schema, draft: Draft, meter: Meter) -> None:
        self._schema = schema
        self._draft = draft
        self._meter = meter

    @contextmanager
    def block(self, name: str, region: tuple[slice, ...]) -> Iterator[NDArray[Any]]:
        located = locate(self._schema, name, region)
        if not located.nbytes:
            yield np.empty(located.shape, located.dtype)
            return
        with self._draft.write(located) as array:
            yield array
        self._meter.advance(located.nbytes)


def locate(schema: Schema, name: str, index: tuple[slice, ...]) -> Region:
    """Where `column[index]` lies in the segment."""
    field = schema.by_name[name]
    column = (schema.rows, *field.shape)
    padded = index + (slice(None),) * (len(column) - len(index))
    ranges = [range(length)[part] for length, part in zip(column, padded, strict=True)]
    if any(each.step != 1 for each in ranges):
        raise ValueError(f"A block's region has no steps, but got {index}.")
    strides = tuple(math.prod(column[axis + 1 :]) * field.dtype.itemsize for axis in range(len(column)))
    offset = sum(each.start * stride for each, stride in zip(ranges, strides, strict=True))
    return Region(schema.spans[name].start + offset, tuple(map(len, ranges)), strides, field.dtype.carrier)
