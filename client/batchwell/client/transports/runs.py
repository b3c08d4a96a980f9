"""Asking a server for a stream's batches, one bounded run at a time.

A run is read to its end at once, so a paused trainer holds nothing on the server and reconnecting is just the
next call.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from batchwell.client.link.endpoint import Allocate, Endpoint, Upload
from batchwell.client.selection import Selection
from batchwell.protocol.description import Description
from batchwell.protocol.errors import ProtocolError
from batchwell.protocol.frames import Block
from batchwell.protocol.schema import ROW_NUMBERS, FieldSpec
from batchwell.protocol.segments import Rows
from batchwell.protocol.steps import Cursor, Deal
from batchwell.v1 import batchwell_pb2 as pb

_RUN_ROWS = 1 << 18
_RUN_STEPS = 1 << 12
_RUN_BYTES = 32 << 20


class Sampling(NamedTuple):
    """All that decides each epoch's order."""

    selection: Selection
    shuffle: bool
    seed: int
    weights: Upload | None


@dataclass(frozen=True)
class Runs:
    """One worker's batches from `start` on, through epoch after epoch."""

    endpoint: Endpoint
    description: Description
    sampling: Sampling
    deal: Deal
    start: Cursor

    def fetches(
        self, columns: Sequence[FieldSpec], allocate: Allocate | None = None
    ) -> Iterator[Callable[[], list[Block]]]:
        """For each run in turn, a function that fetches it."""
        deal, (epoch, position) = self.deal, self.start
        rows = min(_RUN_ROWS, _RUN_BYTES // max(sum(column.row_bytes for column in columns), 1))
        most_steps = min(max(rows // deal.batch_size, 1), _RUN_STEPS)
        while True:
            if steps := min(deal.count(position), most_steps):
                yield functools.partial(self._fetch, columns, allocate, Cursor(epoch, position), steps)
                position += steps * deal.round_rows
            elif deal.count(0):
                epoch, position = epoch + 1, 0
            else:
                return

    def _fetch(self, columns: Sequence[FieldSpec], allocate: Allocate | None, start: Cursor, steps: int) -> list[Block]:
        sampling, deal = self.sampling, self.deal
        has_row_numbers = columns[0] == ROW_NUMBERS
        request = pb.StreamBatchesRequest(
            dataset=self.description.ref,
            selection=sampling.selection.to_proto(),
            weights=sampling.weights.hash if sampling.weights else "",
            shuffle=sampling.shuffle,
            seed=sampling.seed,
            epoch=start.epoch,
            position=start.position,
            batch_size=deal.batch_size,
            last_step=pb.LastStep.ValueType(deal.last_step),
            rank=deal.rank,
            world_size=deal.world_size,
            worker=deal.worker,
            workers=deal.workers,
            steps=steps,
            row_numbers=has_row_numbers,
            fields=[column.name for column in columns[has_row_numbers:]],
        )
        uploads = [upload for upload in (sampling.selection.upload, sampling.weights) if upload]
        sizes = deal.sizes(start.position, steps)
        blocks = self.endpoint.stream_batches(request, columns, sizes, uploads, allocate)
        for block in blocks if has_row_numbers else ():
            self._check(row_numbers(block))
        return blocks

    def _check(self, rows: Rows) -> None:
        # On a GPU, one index out of range would poison the trainer's CUDA context.
        for extreme in (rows.min(), rows.max()):
            if not 0 <= extreme < self.description.schema.rows:
                raise ProtocolError(f"The server sent row {extreme:,} of {self.description.schema.rows:,}.")


def row_numbers(block: Block) -> Rows:
    return block.columns[0].view("int64").reshape(-1)
