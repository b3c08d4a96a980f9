"""The source that has the server gather the rows and send them.

A call asks for one bounded run and is read to its end at once. So a paused trainer holds nothing on the server, and
reconnecting is just the next call.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from batchwell.client.gather.delivery import blocks_ahead, delivery_to, fill_task, gather_through_host
from batchwell.client.gather.runs import runs
from batchwell.client.gather.source import Block, StreamRequest
from batchwell.client.host_memory import as_bytes
from batchwell.client.link.endpoint import Endpoint
from batchwell.protocol.description import Description
from batchwell.protocol.errors import ProtocolError
from batchwell.protocol.sampling.runs import Run
from batchwell.protocol.schema import ROW_NUMBERS, FieldSpec
from batchwell.protocol.segments import Bytes, Rows, as_rows
from batchwell.v1 import batchwell_pb2 as pb

RUN_BYTES = 32 << 20
_RUNS_AHEAD = 1  # beside the one that is awaited, so that the link is busy while a request is on its way


class WireSource:
    transport = "wire"

    def __init__(self, endpoint: Endpoint, description: Description, device: torch.device) -> None:
        self._endpoint = endpoint
        self._description = description
        self._device = device

    def gather(self, columns: Sequence[FieldSpec], rows: range | Rows) -> Block:
        return gather_through_host(columns, rows, self._device, self._fill)

    def blocks(self, request: StreamRequest) -> Iterator[Block]:
        delivery, run_rows = delivery_to(self._device), RUN_BYTES // max(request.row_bytes, 1)
        tasks = (
            fill_task(delivery, request, run.batch_sizes, functools.partial(self._fetch, request, run))
            for run in runs(request, most_epochs=1, most_rows=run_rows, first_rows=run_rows)
        )
        return blocks_ahead(delivery, tasks, _RUNS_AHEAD)

    def _fill(self, fields: Sequence[FieldSpec], rows: range | Rows, outs: Sequence[Bytes]) -> None:
        self._endpoint.read_rows(self._description.ref, fields, as_rows(rows), outs)

    def _fetch(self, request: StreamRequest, run: Run, blocks: list[Block]) -> list[Block]:
        block_rows, sampling = sum(blocks[0].batch_sizes), request.sampling

        def destinations(start: int, stop: int) -> Iterator[Bytes]:
            """The server's blocks are cut into ours as they arrive, so that the bytes are copied only once."""
            for column in range(len(request.columns)):
                for first in range(start - start % block_rows, stop, block_rows):
                    yield as_bytes(blocks[first // block_rows].columns[column])[max(start - first, 0) : stop - first]

        uploads = [upload for upload in (sampling.selection.upload, sampling.weights) if upload]
        message = self._message(request, run)
        self._endpoint.stream_batches(message, request.columns, run.batch_sizes, uploads, destinations)
        return [self._with_rows(request, block) for block in blocks]

    def _message(self, request: StreamRequest, run: Run) -> pb.StreamBatchesRequest:
        sampling, shard, ((start, batch_sizes),) = request.sampling, request.shard, run.stretches
        return pb.StreamBatchesRequest(
            dataset=self._description.ref,
            selection=sampling.selection.to_proto(),
            weights=sampling.weights.hash if sampling.weights else "",
            shuffle=sampling.shuffle,
            seed=sampling.seed,
            epoch=start.epoch,
            position=start.position,
            batch_size=shard.batch_size,
            last_step=pb.LastStep.ValueType(shard.last_step),
            rank=shard.rank,
            world_size=shard.world_size,
            worker=shard.worker,
            workers=shard.workers,
            steps=len(batch_sizes),
            row_numbers=request.columns[0] is ROW_NUMBERS,
            fields=[spec.name for spec in request.columns if spec is not ROW_NUMBERS],
        )

    def _with_rows(self, request: StreamRequest, block: Block) -> Block:
        if request.columns[0] is not ROW_NUMBERS:
            return block
        rows = as_bytes(block.columns[0]).view(np.int64).flatten()
        for extreme in (rows.min(), rows.max()):
            if not 0 <= extreme < self._description.schema.rows:
                raise ProtocolError(f"The server sent row {extreme:,} of {self._description.schema.rows:,}.")
        return block._replace(rows=rows)
