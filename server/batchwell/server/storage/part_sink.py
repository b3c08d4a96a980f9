"""Storing only one part's rows, whatever a reader gives."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.segments import Bytes
from batchwell.server.formats.tiles import Region, copy, shape_of, whole
from batchwell.server.planning.cutting import Cut
from batchwell.server.storage.sink import Sink


class PartSink:
    """Takes blocks of the whole dataset's columns, and passes the part's rows on to `sink`.

    It also keeps the rows that hold the next `tail_bytes` of each column, for hashing. All else is dropped.
    """

    def __init__(self, cut: Cut, sink: Sink, tail_bytes: Mapping[str, int]) -> None:
        self._columns, self._spans, self._sink = cut.plan.schema.columns, cut.spans, sink
        self._tails: dict[str, NDArray[Any]] = {}
        self.wanted: dict[str, range] = {}  # by column: the rows that must be read
        for name, span in cut.spans.items():
            column = self._columns[name]
            rows = -(-tail_bytes[name] // max(column.row_bytes, 1))
            self._tails[name] = np.empty((rows, *column.shape), column.dtype.carrier)
            self.wanted[name] = range(span.start, span.stop + rows)
        self.lacking_bytes = sum(tail.nbytes for tail in self._tails.values())
        self._lock = threading.Lock()

    def tail(self, name: str) -> Bytes:
        return self._tails[name].reshape(-1).view(np.uint8)

    def block(self, name: str, region: Region) -> AbstractContextManager[NDArray[Any]]:
        span, (rows, *within) = self._spans.get(name), region
        if span and span.start <= rows.start and rows.stop <= span.stop:
            return self._sink.block(name, (_shifted(rows, span.start), *within))
        return self._divided(name, rows, (*within, *whole(self._columns[name].shape[len(within) :])))

    @contextmanager
    def _divided(self, name: str, rows: slice, within: Region) -> Iterator[NDArray[Any]]:
        values = np.empty(shape_of((rows, *within)), self._columns[name].dtype.carrier)
        yield values
        if (span := self._spans.get(name)) is None:  # the whole's offsets or sizes
            return
        if own := _overlap(rows, span):
            with self._sink.block(name, (_shifted(own, span.start), *within)) as block:
                copy(block, values[_shifted(own, rows.start)])
        if beyond := _overlap(rows, range(span.stop, self.wanted[name].stop)):
            block = self._tails[name][_shifted(beyond, span.stop), *within]
            copy(block, values[_shifted(beyond, rows.start)])
            with self._lock:
                self.lacking_bytes -= block.nbytes


def _overlap(rows: slice, span: range) -> range:
    return range(max(rows.start, span.start), min(rows.stop, span.stop))


def _shifted(rows: slice | range, origin: int) -> slice:
    return slice(rows.start - origin, rows.stop - origin)
