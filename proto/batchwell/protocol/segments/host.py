"""A segment in host memory or in a file."""

import mmap
from collections.abc import Sequence

from batchwell.protocol.description import Location, Placement
from batchwell.protocol.schema import Schema
from batchwell.protocol.segments import Bytes, Rows
from batchwell.protocol.segments.pages import advise, map_bytes, prefetch

__all__ = ["HostSegment", "map_bytes"]


class HostSegment:
    def __init__(self, descriptor: int, schema: Schema, placement: Placement) -> None:
        memory = map_bytes(descriptor, placement.size)
        self._on_disk = placement.location is Location.DISK
        if self._on_disk:  # or each row that is not in memory would bring megabytes of its neighbours
            advise(memory.ctypes.data, memory.size, mmap.MADV_RANDOM)
        self._columns = {
            field.name: memory[schema.spans[field.name]].reshape(schema.rows, field.row_bytes)
            for field in schema.fields
        }

    def take(self, name: str, rows: Rows, out: Bytes, skip: int = 0) -> None:
        column = self._columns[name]
        if out.shape[1] == column.shape[1]:
            column.take(rows, axis=0, out=out, mode="clip")  # the default mode copies twice
        else:
            out[:] = column[rows, skip : skip + out.shape[1]]

    def read_ahead(self, names: Sequence[str], rows: Rows) -> None:
        if self._on_disk:
            for name in names:
                column = self._columns[name]
                prefetch(column.ctypes.data + rows * column.shape[1], column.shape[1])
