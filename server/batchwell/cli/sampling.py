"""Reads a few rows of a planned dataset, without storing it."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.server.plan import Plan

# A dataset of this size is read whole, so that rows from all over it are seen. A larger one gives its first
# rows, and is read this much further in search of their labels.
_PATIENCE_BYTES = 128 << 20


class _Enough(Exception):
    pass


def sample_rows(
    plan: Plan, count: int, needed: Sequence[str], wanted: Sequence[str]
) -> tuple[list[int], dict[str, NDArray[Any]]]:
    """Some row numbers, and those rows of each `needed` field and of the `wanted` ones that are at hand."""
    count = min(count, plan.schema.rows)
    last = plan.schema.rows - 1 if plan.schema.nbytes <= _PATIENCE_BYTES else count - 1
    sink = _RowPicker(plan, np.linspace(0, last, count).round().astype(np.int64), needed, wanted)
    try:
        plan.load(sink)
    except Exception:  # a reader may have dressed `_Enough` as an error of its own
        if not sink.has_enough():
            raise
    return sink.rows.tolist(), {name: kept for name, kept in sink.kept.items() if not sink.lacking[name]}


class _RowPicker:
    """A sink that keeps the given rows, and ends the load once it has them."""

    def __init__(self, plan: Plan, rows: NDArray[np.int64], needed: Sequence[str], wanted: Sequence[str]):
        self._schema, self._needed, self.rows = plan.schema, needed, rows
        fields = [plan.schema.by_name[name] for name in (*needed, *wanted)]
        self.kept = {field.name: np.empty((len(rows), *field.shape), field.dtype.carrier) for field in fields}
        self.lacking = {name: kept.size for name, kept in self.kept.items()}
        self._bytes_since_needed = 0
        self._lock = threading.Lock()

    def has_enough(self) -> bool:
        return not any(self.lacking.values()) or self._bytes_since_needed > _PATIENCE_BYTES

    @contextlib.contextmanager
    def block(self, name: str, region: tuple[slice, ...]) -> Iterator[NDArray[Any]]:
        if self.has_enough():
            raise _Enough
        field = self._schema.by_name[name]
        shape = [part.stop - part.start for part in region] + list(field.shape[len(region) - 1 :])
        block = np.empty(shape, field.dtype.carrier)
        yield block
        inside = np.flatnonzero((region[0].start <= self.rows) & (self.rows < region[0].stop))
        with self._lock:
            if not any(self.lacking[each] for each in self._needed):
                self._bytes_since_needed += block.nbytes
            if name in self.kept:
                for index in inside:
                    self.kept[name][index, ...][region[1:]] = block[self.rows[index] - region[0].start]
                self.lacking[name] -= len(inside) * math.prod(shape[1:])
