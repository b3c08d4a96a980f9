"""A segment in host memory or in a file."""

from collections.abc import Sequence

from batchwell.protocol.description import Placement
from batchwell.protocol.schema import Schema
from batchwell.protocol.segments import Bytes, Rows
from batchwell.protocol.segments.pages import map_bytes

__all__ = ["HostSegment", "map_bytes"]


class HostSegment:
    def __init__(self, descriptor: int, schema: Schema, placement: Placement) -> None:
        memory = map_bytes(descriptor, placement.size)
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
        pass
