"""The source that joins several others, each by its own route.

Background threads fetch each part's rows of a block, from all servers at once. The rows are then put in their places:
in host memory by another background thread, and on a GPU by the trainer's own, which never waits for it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchwell.client import host_memory
from batchwell.client.devices import CPU, upload
from batchwell.client.fields import torch_dtype
from batchwell.client.gather.delivery import Delivery, HostDelivery, delivery_to
from batchwell.client.gather.gpu import GpuSource
from batchwell.client.gather.host import HostSource
from batchwell.client.gather.interleaving import Interleaving
from batchwell.client.gather.joined_host import JoinedHostBlocks
from batchwell.client.gather.runs import cut, sampled_runs
from batchwell.client.gather.served import served_source
from batchwell.client.gather.source import Block, StreamRequest
from batchwell.client.gather.span_source import Projection, SpanSource
from batchwell.client.link.background import ahead
from batchwell.client.link.routes import Route
from batchwell.client.ragged import Ragged
from batchwell.client.rows.joined import PART_NUMBERS, JoinedRoute, Piece, Served
from batchwell.client.rows.spans import STORED_ROWS
from batchwell.protocol.schema import ROW_NUMBERS, AnySpec, FieldSpec, VaryingSpec
from batchwell.protocol.segments import Rows, as_rows

_HOST_BLOCK_BYTES = 16 << 20  # larger than one source's, since each block costs a task and a plan for every part
_GPU_BLOCK_BYTES = 32 << 20
_BLOCKS_AHEAD = 2

_Fetched = Callable[[], list[Any]]  # gives a part's columns, on the thread that joins them


class _Plan(NamedTuple):
    """A block before it is read."""

    batch_sizes: Sequence[int]
    rows: Rows
    pieces: list[Piece]


class JoinedSource:
    def __init__(self, route: JoinedRoute, device: torch.device, projection: Projection | None) -> None:
        self.transport = "+".join(dict.fromkeys(way for each in route.routes for way in each.transport.split("+")))
        self._route, self._joined = route, route.joined
        self._device = device
        self._join_device = device if device.type == "cuda" else CPU
        self._projection = projection or Projection()
        self._varying = {spec.values.name: spec for spec in self._joined.description.schema.varying}

    def gather(self, columns: Sequence[FieldSpec], rows: range | Rows) -> Block:
        plan, parts = self._plan([len(rows)], as_rows(rows)), self._parts(columns, HostDelivery(self._join_device))
        if not plan.pieces:  # so that the empty columns have their shapes
            plan.pieces.append(Piece(0, plan.rows, plan.rows))
        fetched = [parts[piece.served].fetch(piece.rows) for piece in plan.pieces]
        return self._delivered(columns, self._join(columns, plan, fetched))

    def blocks(self, request: StreamRequest) -> Iterator[Block]:
        if not self._projection.on_host and JoinedHostBlocks.can_give(self._route, request.columns):
            return JoinedHostBlocks(self._route, self._device).blocks(request)
        host_memory.keep_freed_memory()
        is_on_gpu, columns = self._join_device != CPU, request.columns
        per_block = request.batches_in(_GPU_BLOCK_BYTES if is_on_gpu else _HOST_BLOCK_BYTES)
        plans = (
            self._plan(sizes, rows[part])
            for batch_sizes, rows in sampled_runs(request)
            for sizes, part in cut(batch_sizes, per_block)
        )
        fetched = self._fetched(plans, self._parts(columns, delivery_to(self._join_device)))
        joins = (functools.partial(self._join, columns, *each) for each in fetched)
        blocks = (join() for join in joins) if is_on_gpu else ahead(joins, 1)
        return (self._delivered(columns, block) for block in blocks)

    def _plan(self, batch_sizes: Sequence[int], rows: Rows) -> _Plan:
        return _Plan(batch_sizes, rows, self._joined.pieces(rows))

    def _parts(self, columns: Sequence[FieldSpec], delivery: Delivery) -> list["_PartReader"]:
        specs = [self._varying.get(each.name, each) for each in columns if not _is_numbers(each)]
        return [
            _PartReader(served, route, specs, self._projection, self._join_device, delivery)
            for served, route in zip(self._joined.served, self._route.routes, strict=True)
        ]

    def _fetched(self, plans: Iterable[_Plan], parts: list["_PartReader"]) -> Iterator[tuple[_Plan, list[_Fetched]]]:
        plans, early = itertools.tee(plans)
        tasks = (
            functools.partial(parts[piece.served].fetch, piece.rows)
            for plan in early
            for piece in plan.pieces
            if not parts[piece.served].is_at_hand
        )
        results = ahead(tasks, _BLOCKS_AHEAD * len(parts))
        for plan in plans:
            readers = [(parts[piece.served], piece.rows) for piece in plan.pieces]
            yield plan, [part.fetch(rows) if part.is_at_hand else next(results) for part, rows in readers]

    def _join(self, columns: Sequence[FieldSpec], plan: _Plan, fetched: list[_Fetched]) -> Block:
        interleaving = Interleaving([piece.places for piece in plan.pieces], self._join_device)
        fields = zip(*(each() for each in fetched), strict=True)
        made: list[Tensor | Ragged] = []
        for column in columns:
            if _is_numbers(column):
                made.append(
                    upload(torch.tensor(self._joined.numbers(column, plan.rows), device=CPU), self._join_device)
                )
            else:
                made.append(
                    (interleaving.varying if column.name in self._varying else interleaving.fixed)(next(fields))
                )
        return Block(plan.batch_sizes, made, plan.rows)

    def _delivered(self, columns: Sequence[FieldSpec], block: Block) -> Block:
        if self._device == self._join_device:
            return block
        moved = [
            each if column.name in self._projection.on_host else _with_values(each, _values(each).to(self._device))
            for column, each in zip(columns, block.columns, strict=True)
        ]
        return block._replace(columns=moved)


class _PartReader:
    """Reads one served dataset's rows as columns of the joined fields `specs`."""

    def __init__(
        self,
        served: Served,
        route: Route,
        specs: list[AnySpec],
        projection: Projection,
        device: torch.device,
        delivery: Delivery,
    ) -> None:
        self._route, self._specs, self._delivery = route, specs, delivery
        description = served.remote.description
        stored = [description.field_named(spec.name) for spec in specs]
        self._columns = list(map(_column, stored))
        self._stays = [_column(spec).name in projection.on_host for spec in specs]
        on_host = frozenset(column.name for column in itertools.compress(self._columns, self._stays))
        is_joined_on_host, device = device == CPU, device if route.on_gpu else CPU
        needs_spans = served.view != STORED_ROWS or on_host or any(isinstance(spec, VaryingSpec) for spec in stored)
        own = Projection(served.view, on_host, projection.most_values) if needs_spans else None
        self._source = served_source(route, description, device, own)
        is_mapped_here = isinstance(self._source, HostSource) and is_joined_on_host
        self.is_at_hand = not specs or is_mapped_here or isinstance(self._source, GpuSource)  # so `fetch` is instant

    def fetch(self, rows: Rows) -> _Fetched:
        """Does all that may have to wait, on any thread."""
        if not self._specs:
            return list
        if self.is_at_hand:
            return lambda: self._conformed(self._source.gather(self._columns, rows).columns)
        if self._route.on_gpu:
            assert isinstance(self._source, SpanSource)
            finish = self._source.prepare(self._columns, rows)
            return lambda: self._conformed(finish().columns)
        block = self._source.gather(self._columns, rows)
        sent = [index for index, stays in enumerate(self._stays) if not stays]
        with self._delivery.background_work():
            values = self._delivery.send(block._replace(columns=[_values(block.columns[index]) for index in sent]))

        def receive() -> list[Any]:
            columns = list(block.columns)
            for index, each in zip(sent, self._delivery.receive(values).columns, strict=True):
                columns[index] = _with_values(columns[index], each)
            return self._conformed(columns)

        return receive

    def _conformed(self, columns: Sequence[Any]) -> list[Any]:
        """In the joined fields' types, and as a Ragged wherever another part's samples vary."""
        conformed = []
        for spec, column in zip(self._specs, columns, strict=True):
            if _values(column).dtype != (dtype := torch_dtype(_column(spec).dtype)):
                column = _with_values(column, _values(column).to(dtype))
            if isinstance(spec, VaryingSpec) and isinstance(column, Tensor):
                outer = column.ndim - len(spec.shape)  # the rows, and in windows their samples
                sizes = np.array(column.shape[outer:])[list(spec.varying_axes)]
                sizes = np.tile(sizes, (column.shape[:outer].numel(), 1))
                column = Ragged.with_sizes(column.view(-1), sizes, spec.shape)
            conformed.append(column)
        return conformed


def _is_numbers(column: FieldSpec) -> bool:
    return column is ROW_NUMBERS or column is PART_NUMBERS


def _column(spec: AnySpec) -> FieldSpec:
    return spec.values if isinstance(spec, VaryingSpec) else spec


def _values(column: Tensor | Ragged) -> Tensor:
    return column.values if isinstance(column, Ragged) else column


def _with_values(column: Tensor | Ragged, values: Tensor) -> Tensor | Ragged:
    return column.with_values(values) if isinstance(column, Ragged) else values
