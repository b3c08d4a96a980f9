"""The source that maps a server's copy in host memory or on disk."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from batchwell.client.gather.delivery import blocks_ahead, delivery_to, fill_task, gather_through_host
from batchwell.client.gather.runs import cut, sampled_runs
from batchwell.client.gather.source import Block, StreamRequest
from batchwell.client.host_memory import as_bytes, scatter
from batchwell.client.link.attachment import Attachment
from batchwell.protocol.schema import ROW_NUMBERS, FieldSpec
from batchwell.protocol.segments import Bytes, Rows, Segment

NARROW_BYTES = 32 << 10  # of one column of a block


class HostBlocks:
    """A stream's blocks from host memory. Background threads gather with NumPy, which releases the GIL."""

    # Large enough to spread the cost of a hand-over between threads, small enough to stay in cache.
    task_bytes, tasks_ahead = 8 << 20, 2

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def blocks(self, request: StreamRequest) -> Iterator[Block]:
        delivery, columns = delivery_to(self._device), request.columns
        per_block = request.batches_in(delivery.block_bytes)
        block_bytes = max(per_block * request.shard.batch_size * request.row_bytes, 1)
        per_task = per_block * max(self.task_bytes // block_bytes, 1)
        # More of the larger blocks would outgrow the cache.
        tasks_ahead = self.tasks_ahead if block_bytes <= self.task_bytes else 1

        def fill(rows: Rows, blocks: list[Block]) -> list[Block]:
            parts = [part for _, part in cut([sum(block.batch_sizes) for block in blocks], 1)]
            self._fill_blocks(columns, rows, parts, blocks)
            return [
                Block(block.batch_sizes, block.columns, rows[part]) for block, part in zip(blocks, parts, strict=True)
            ]

        tasks = (
            fill_task(delivery, request, sizes, functools.partial(fill, rows[part]))
            for batch_sizes, rows in sampled_runs(request)
            for sizes, part in cut(batch_sizes, per_task)
        )
        return blocks_ahead(delivery, tasks, tasks_ahead)

    def _fill_blocks(self, columns: Sequence[FieldSpec], rows: Rows, parts: list[slice], blocks: list[Block]) -> None:
        """Each block has one of `parts` of the rows."""
        raise NotImplementedError


class HostSource(HostBlocks):
    transport = "shared-memory"

    def __init__(self, attachment: Attachment, device: torch.device) -> None:
        super().__init__(device)
        self._attachment = attachment

    def gather(self, columns: Sequence[FieldSpec], rows: range | Rows) -> Block:
        return gather_through_host(columns, rows, self._device, self._fill)

    def _fill_blocks(self, columns: Sequence[FieldSpec], rows: Rows, parts: list[slice], blocks: list[Block]) -> None:
        segment = self._segment_for(columns, rows)
        for index, spec in enumerate(columns):
            fill_column(segment.take, spec, rows, parts, [block.columns[index] for block in blocks])

    def _fill(self, fields: Sequence[FieldSpec], rows: range | Rows, outs: Sequence[Bytes]) -> None:
        segment = self._segment_for(fields, rows)
        for spec, out in zip(fields, outs, strict=True):
            segment.take(spec.name, rows, out)

    def _segment_for(self, columns: Sequence[FieldSpec], rows: range | Rows) -> Segment:
        """Never keep it across a `yield`, or an idle trainer would hold a lost server's memory."""
        self._attachment.check()
        segment = self._attachment.segment
        segment.read_ahead([spec.name for spec in columns if spec is not ROW_NUMBERS], rows)
        return segment


def fill_column(
    take: Callable[[str, Rows, Bytes], None], spec: FieldSpec, rows: Rows, parts: list[slice], tensors: list[Tensor]
) -> None:
    if spec is not ROW_NUMBERS and tensors[0].nbytes > NARROW_BYTES:
        for part, tensor in zip(parts, tensors, strict=True):
            take(spec.name, rows[part], as_bytes(tensor))
        return
    # Each gather gives up the GIL, and getting it back costs more than copying a narrow column twice.
    if spec is ROW_NUMBERS:
        gathered = rows.view(np.uint8)
    else:
        take(spec.name, rows, gathered := np.empty((len(rows), spec.row_bytes), np.uint8))
    scatter(gathered, tensors)
