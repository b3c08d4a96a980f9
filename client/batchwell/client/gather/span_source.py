"""The source for all that is more than whole rows of fixed shape: varying fields, windows and packs.

The trainer runs the sampler, its view turns the rows into spans of stored columns, and those are read by the route at
hand. Beside a GPU's copy, what the host needs (offsets and text) comes by the wire, so nothing waits for the GPU.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from batchwell.client import host_memory
from batchwell.client.devices import CPU, upload
from batchwell.client.fields import torch_dtype
from batchwell.client.gather.delivery import Delivery, HostDelivery, delivery_to
from batchwell.client.gather.offsets import locate
from batchwell.client.gather.runs import FIRST_RUN_ROWS, runs
from batchwell.client.gather.source import MOST_BLOCK_BATCHES, Block, StreamRequest
from batchwell.client.link.background import ahead
from batchwell.client.link.routes import Route
from batchwell.client.ragged import Ragged, as_words, fixed_size, span_index
from batchwell.client.rows.spans import STORED_ROWS, Spans, View
from batchwell.protocol.description import Description
from batchwell.protocol.sampling.runs import Run
from batchwell.protocol.schema import ROW_NUMBERS, AnySpec, FieldSpec, VaryingSpec
from batchwell.protocol.segments import Bytes, Rows, as_rows
from batchwell.protocol.segments.gpu import GpuSegment
from batchwell.protocol.segments.spans import offsets_of

_RUN_ROWS = 1 << 15
_RUN_BYTES = 256 << 20
_FIRST_RUN_BYTES = 2 << 20  # since each page of a new mapping faults once
_RUN_EPOCHS = 128
_SPAN_BYTES = 64  # while it is planned. Each row of a window may be a span.
_HOST_BLOCK_BYTES = 4 << 20  # as padded and converted
_UNPADDED_FACTOR = 8  # a block with varying fields may be larger, since the host pads it a batch at a time
_GPU_BLOCK_BYTES = 32 << 20  # less than for whole rows, since each value takes an index too
_BLOCKS_AHEAD = 2
_LEAST_COPIED_VALUES = 1 << 15  # in a span on average. A GPU then copies each span, with no index.


class Projection(NamedTuple):
    """What a template needs of its columns, which are named as they are stored."""

    view: View = STORED_ROWS
    on_host: frozenset[str] = frozenset()  # columns that stay in host memory, whatever the device
    most_values: Mapping[str, int] = {}  # that are needed of each sample


class Plan(NamedTuple):
    """A block before it is read."""

    batch_sizes: Sequence[int]
    spans: list[Spans]  # for each column but the row numbers
    rows: Rows | None


class SpanSource:
    def __init__(self, route: Route, description: Description, device: torch.device, projection: Projection) -> None:
        self.transport = route.transport
        self._route = route
        self._description = description
        self._device = device
        self._view, self._on_host, self._most_values = projection
        self._fields: dict[str, AnySpec] = {spec.values.name: spec for spec in description.schema.varying}

    def locate(self, spec: VaryingSpec, rows: Rows) -> Spans:
        """The values of these served rows."""
        return locate(self._read, spec, rows)

    def gather(self, columns: Sequence[FieldSpec], rows: range | Rows) -> Block:
        plan, delivery = self._plan(columns, [len(rows)], as_rows(rows)), HostDelivery(CPU)
        tensors = self._read_task(plan, delivery)()
        for index, spans in enumerate(plan.spans):
            if index in tensors and self._device != CPU and spans.column.name not in self._on_host:
                tensors[index] = tensors[index].to(self._device)
        return self._block(columns, plan, tensors)

    def prepare(self, columns: Sequence[FieldSpec], rows: Rows) -> Callable[[], Block]:
        """`gather` from a GPU's copy in two steps: what the host needs now, on any thread, and the launches later."""
        plan = self._plan(columns, [len(rows)], rows)
        return functools.partial(self._block, columns, plan, self._read_task(plan, HostDelivery(CPU))())

    def blocks(self, request: StreamRequest) -> Iterator[Block]:
        host_memory.keep_freed_memory()
        delivery = HostDelivery(CPU) if self._route.on_gpu else delivery_to(self._device)
        span_bytes = _SPAN_BYTES * len(request.columns) * (self._view.window_size or 1)
        row_bytes = request.converted_row_bytes + span_bytes
        run_rows = min(_RUN_BYTES // row_bytes, _RUN_ROWS), min(_FIRST_RUN_BYTES // row_bytes, FIRST_RUN_ROWS)
        planning = (functools.partial(self._plans, request, run) for run in runs(request, _RUN_EPOCHS, *run_rows))

        def task(plan: Plan) -> Callable[[], tuple[Plan, dict[int, Tensor]]]:
            read = self._read_task(plan, delivery)
            return lambda: (plan, read())

        for plan, tensors in ahead((task(plan) for plans in ahead(planning, 1) for plan in plans), _BLOCKS_AHEAD):
            if sent := [index for index in tensors if plan.spans[index].column.name not in self._on_host]:
                received = delivery.receive(Block(plan.batch_sizes, [tensors[index] for index in sent], None))
                tensors.update(zip(sent, received.columns, strict=True))
            yield self._block(request.columns, plan, tensors)

    def _plan(self, columns: Sequence[FieldSpec], batch_sizes: Sequence[int], rows: Rows) -> Plan:
        has_rows = columns[0] is ROW_NUMBERS or self._view == STORED_ROWS
        spans = [self._spans(column, rows) for column in columns if column is not ROW_NUMBERS]
        return Plan(batch_sizes, spans, self._view.row_numbers(rows) if has_rows else None)

    def _spans(self, column: FieldSpec, rows: Rows) -> Spans:
        spans = self._view.spans(self._fields.get(column.name, column), rows, self.locate)
        if column.name in self._most_values:
            return spans._replace(counts=np.minimum(spans.counts, self._most_values[column.name]))
        return spans

    def _plans(self, request: StreamRequest, run: Run) -> list[Plan]:
        """A run, cut into blocks. One long sample makes its whole batch large, so each batch is weighed."""
        batch_sizes = run.batch_sizes
        whole = self._plan(request.columns, batch_sizes, run.rows(request.sampling.sampler))
        bounds = offsets_of(np.array(batch_sizes))
        row_bytes = np.full(len(batch_sizes), request.converted_row_bytes)
        for spans in whole.spans:
            if spans.sizes is not None and spans.firsts is None:
                longest = np.maximum.reduceat(spans.counts, bounds[:-1])
                row_bytes += longest * spans.column.row_bytes
            elif spans.kept is not None:
                row_bytes += spans.column.row_bytes
        most_bytes = _HOST_BLOCK_BYTES * (
            _UNPADDED_FACTOR if any(each.sizes is not None for each in whole.spans) else 1
        )
        most_bytes = _GPU_BLOCK_BYTES if self._device.type == "cuda" else most_bytes
        plans = []
        for batches in _groups((row_bytes * batch_sizes).tolist(), most_bytes):
            part = slice(bounds[batches.start], bounds[batches.stop])
            rows = None if whole.rows is None else whole.rows[part]
            plans.append(Plan(batch_sizes[batches], [spans.of_rows(part) for spans in whole.spans], rows))
        return plans

    def _read_task(self, plan: Plan, delivery: Delivery) -> Callable[[], dict[int, Tensor]]:
        """A task that reads the columns that pass through host memory, and gives them by their place in the plan."""
        tensors: dict[int, Tensor] = {}
        sent = []
        for index, spans in enumerate(plan.spans):
            column, count = self._layout(plan, spans)
            if spans.column.name in self._on_host:
                tensors[index] = HostDelivery(CPU).allocate(column, count)
            elif not self._route.on_gpu:
                tensors[index] = delivery.allocate(column, count)
                sent.append(index)

        def task() -> dict[int, Tensor]:
            with delivery.background_work():
                self._read([plan.spans[index] for index in tensors], list(map(host_memory.as_bytes, tensors.values())))
                uploaded = delivery.send(Block(plan.batch_sizes, [tensors[index] for index in sent], None))
                tensors.update(zip(sent, uploaded.columns, strict=True))  # here, since freeing pinned memory calls CUDA
            return tensors

        return task

    def _layout(self, plan: Plan, spans: Spans) -> tuple[FieldSpec, int]:
        """A column's tensor, as so many rows of a fixed shape."""
        if spans.sizes is not None:
            return spans.column, int(spans.counts.sum())
        return cast(FieldSpec, self._view.spec(spans.column)), sum(plan.batch_sizes)

    def _read(self, columns: Sequence[Spans], outs: Sequence[Bytes]) -> None:
        read_spans(self._route, self._description, columns, outs)

    def _block(self, columns: Sequence[FieldSpec], plan: Plan, tensors: dict[int, Tensor]) -> Block:
        made: list[Tensor | Ragged] = []
        if columns[0] is ROW_NUMBERS:
            made.append(upload(torch.tensor(plan.rows, device=CPU), self._device))
        for index, spans in enumerate(plan.spans):
            values = tensors[index] if index in tensors else self._gather_on_gpu(plan, spans)
            made.append(values if spans.sizes is None else self._ragged(values, spans, spans.sizes))
        return Block(plan.batch_sizes, made, plan.rows)

    def _ragged(self, values: Tensor, spans: Spans, sizes: Rows) -> Ragged:
        shape, counts = self._view.spec(self._fields.get(spans.column.name, spans.column)).shape, spans.counts
        if spans.kept is not None:
            (starts, counts), values = spans.kept.T, values.view(-1)
            if counts.sum() < len(values):
                index = span_index(
                    starts + np.arange(len(starts)) * fixed_size(spans.column.shape), counts, values.device
                )
                values = as_words(values)[index].view(values.dtype)
        offsets = offsets_of(counts)
        if self._view.pack_length:
            return Ragged(values, offsets[spans.firsts], sizes, shape, counts)
        return Ragged(values, offsets, sizes, shape)

    def _gather_on_gpu(self, plan: Plan, spans: Spans) -> Tensor:
        assert self._route.attachment is not None
        segment, name = cast(GpuSegment, self._route.attachment.segment), spans.column.name
        column, count = self._layout(plan, spans)
        if not (total := spans.counts.sum()):
            return torch.empty((count, *column.shape), dtype=torch_dtype(column.dtype), device=self._device)
        if total >= len(spans.counts) * _LEAST_COPIED_VALUES:
            values = segment.copy_spans(name, spans.starts, spans.counts)
        else:
            (values,) = segment.gather([name], span_index(spans.starts, spans.counts, self._device))
        return values.view(count, *column.shape)


def read_spans(route: Route, description: Description, columns: Sequence[Spans], outs: Sequence[Bytes]) -> None:
    """Into host memory, from one server or its mapping."""
    if route.attachment is None or route.on_gpu:
        route.endpoint.read_spans(description.ref, [spans[:3] for spans in columns], outs)
        return
    route.attachment.check()
    segment = route.attachment.segment
    for spans in columns:
        segment.read_spans_ahead(spans.column.name, spans.starts, spans.counts)
    for spans, out in zip(columns, outs, strict=True):
        segment.take_spans(spans.column.name, spans.starts, spans.counts, out)


def _groups(batch_bytes: list[int], most_bytes: int) -> Iterator[slice]:
    """Consecutive batches that together take at most so many bytes, or else a single one."""
    first = total = 0
    for index, nbytes in enumerate(batch_bytes):
        if index > first and (total + nbytes > most_bytes or index - first == MOST_BLOCK_BATCHES):
            yield slice(first, index)
            first, total = index, 0
        total += nbytes
    yield slice(first, len(batch_bytes))
