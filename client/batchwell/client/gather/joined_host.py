"""The source that joins several mappings in host memory, where all have the same whole rows of fixed shape.

All of them lie in this process's one address space. So a single gather by address takes each row from its part straight
to its place, and a joined stream copies no more than a plain one.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from batchwell.client import host_memory
from batchwell.client.gather.host import HostBlocks, fill_column
from batchwell.client.gather.source import Block
from batchwell.client.link.attachment import Attachment
from batchwell.client.rows.joined import PART_NUMBERS, JoinedRoute
from batchwell.client.rows.spans import STORED_ROWS
from batchwell.protocol.schema import ROW_NUMBERS, FieldSpec
from batchwell.protocol.segments import Bytes, Rows
from batchwell.protocol.segments.host import HostSegment
from batchwell.protocol.segments.spans import copy_spans

_LEAST_CHUNK_BYTES = 64  # smaller chunks cost more to index than a second copy of the rows


class JoinedHostBlocks(HostBlocks):
    def __init__(self, route: JoinedRoute, device: torch.device) -> None:
        super().__init__(device)
        self._joined = route.joined
        self._attachments = [cast(Attachment, each.attachment) for each in route.routes]
        self._columns: dict[str, _Columns] = {}

    @staticmethod
    def can_give(route: JoinedRoute, columns: Sequence[FieldSpec]) -> bool:
        fields = [column for column in columns if column is not ROW_NUMBERS and column is not PART_NUMBERS]
        for (remote, view), each in zip(route.joined.served, route.routes, strict=True):
            stored = remote.description.schema.by_name
            is_alike = all(spec.name in stored and stored[spec.name].dtype == spec.dtype for spec in fields)
            if each.attachment is None or each.on_gpu or view != STORED_ROWS or not is_alike:
                return False
        return True

    def _fill_blocks(self, columns: Sequence[FieldSpec], rows: Rows, parts: list[slice], blocks: list[Block]) -> None:
        for attachment in self._attachments:
            attachment.check()
        segments = [cast(HostSegment, attachment.segment) for attachment in self._attachments]  # keeps them mapped
        served, own = self._joined.locate(rows)
        for index, spec in enumerate(columns):
            tensors = [block.columns[index] for block in blocks]
            if spec is ROW_NUMBERS or spec is PART_NUMBERS:
                host_memory.scatter(self._joined.numbers(spec, rows), tensors)
            elif spec.row_bytes:
                for number, segment in enumerate(segments):
                    if segment.is_on_disk:
                        segment.read_ahead([spec.name], own[served == number])
                if spec.name not in self._columns:
                    self._columns[spec.name] = _Columns([segment.column(spec.name) for segment in segments])
                memory = self._columns[spec.name]
                fill_column(memory.take, spec, memory.index(served, own), parts, tensors)


class _Columns:
    """Columns with rows of one size, as one array of chunks that reaches from the first of them to the last.

    Only the chunks of their rows may be read, since what lies between them need not be mapped. It holds only
    addresses, so that an idle trainer keeps no lost server's memory. The caller keeps the columns mapped as it reads.
    """

    def __init__(self, columns: list[Bytes]) -> None:
        addresses, row_bytes = np.array([column.ctypes.data for column in columns]), columns[0].shape[1]
        offsets = addresses - addresses.min()
        chunk_bytes = math.gcd(row_bytes, *offsets.tolist())
        self._firsts, self._row_chunks = offsets // chunk_bytes, row_bytes // chunk_bytes
        self._is_by_chunk = self._row_chunks > 1 and chunk_bytes >= _LEAST_CHUNK_BYTES
        nbytes = max(offset + column.nbytes for offset, column in zip(offsets.tolist(), columns, strict=True))
        self._chunks = host_memory.bytes_at(int(addresses.min()), (nbytes // chunk_bytes, chunk_bytes))

    def index(self, columns: Rows, rows: Rows) -> Rows:
        """What `take` needs for each of these rows: its first chunk, or all its chunks."""
        starts: Rows = self._firsts.take(columns, mode="clip")
        starts += rows if self._row_chunks == 1 else rows * self._row_chunks
        return starts[:, None] + np.arange(self._row_chunks) if self._is_by_chunk else starts

    def take(self, name: str, index: Rows, out: Bytes) -> None:
        if self._is_by_chunk or self._row_chunks == 1:
            self._chunks.take(index, axis=0, out=out.reshape(*index.shape, -1), mode="clip")  # the default copies twice
        else:
            copy_spans(self._chunks, index, np.full(len(index), self._row_chunks), out)
