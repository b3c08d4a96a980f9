"""The sources for a dataset in parts. A block is filled in host memory, from all parts' servers and mappings at once.

Rows of a part that lies on the trainer's GPU are left out of that, and are copied into the block on the GPU.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from batchwell.client.devices import upload
from batchwell.client.gather.delivery import gather_through_host
from batchwell.client.gather.host import NARROW_BYTES, HostBlocks
from batchwell.client.gather.source import Block, StreamRequest
from batchwell.client.gather.span_source import Plan, Projection, SpanSource, read_spans
from batchwell.client.gather.wire import RUN_BYTES
from batchwell.client.host_memory import as_bytes, scatter
from batchwell.client.link.background import all_at_once
from batchwell.client.link.parts import PartRoute, RouteToParts
from batchwell.client.ragged import as_words, span_index
from batchwell.client.rows.part_layout import Layout, places_by_part
from batchwell.client.rows.spans import Spans
from batchwell.protocol.description import Description
from batchwell.protocol.frames import Scattered
from batchwell.protocol.limits import READ_ROWS
from batchwell.protocol.schema import ROW_NUMBERS, FieldSpec
from batchwell.protocol.segments import Bytes, Rows, as_rows
from batchwell.protocol.segments.gpu import GpuSegment
from batchwell.protocol.segments.spans import copy_spans, offsets_of, put_rows

_CALL_BYTES = 2 << 20  # a call costs a server as much as half a megabyte does
_MOST_TASK_BYTES = 128 << 20


def task_bytes_for(parts: int) -> int:
    """How much a trainer asks of all parts at once."""
    return min(max(parts * _CALL_BYTES, RUN_BYTES), _MOST_TASK_BYTES)


class PartsSource(HostBlocks):
    """For whole rows of fixed shape. Each goes from its frame straight to its place in its batch."""

    tasks_ahead = 1

    def __init__(self, route: RouteToParts, device: torch.device) -> None:
        super().__init__(device)
        self.transport = route.transport
        self.task_bytes = task_bytes_for(len(route.parts))
        self._parts = route.parts
        self._part_layout = _layout_of(route)
        self._on_gpu = _mapped_on(device, route)

    def gather(self, columns: Sequence[FieldSpec], rows: range | Rows) -> Block:
        def fill(fields: Sequence[FieldSpec], some: range | Rows, outs: Sequence[Bytes]) -> None:
            self._fill(fields, as_rows(some), [[out] for out in outs])

        return self._completed(columns, gather_through_host(columns, rows, self._device, fill), rows)

    def blocks(self, request: StreamRequest) -> Iterator[Block]:
        return (self._completed(request.columns, block, cast(Rows, block.rows)) for block in super().blocks(request))

    def _fill_blocks(self, columns: Sequence[FieldSpec], rows: Rows, parts: list[slice], blocks: list[Block]) -> None:
        fields, outs, narrow = [], [], []
        for spec, tensors in zip(columns, zip(*(block.columns for block in blocks), strict=True), strict=True):
            if spec is ROW_NUMBERS:
                narrow.append((rows.view(np.uint8), tensors))
                continue
            fields.append(spec)
            if tensors[0].nbytes > NARROW_BYTES * len(self._parts):
                outs.append(list(map(as_bytes, tensors)))
            else:  # copying it twice costs less than a step for each block and part
                outs.append([np.empty((len(rows), spec.row_bytes), np.uint8)])
                narrow.append((outs[-1][0], tensors))
        self._fill(fields, rows, outs)
        for values, tensors in narrow:
            scatter(values, tensors)

    def _fill(self, fields: Sequence[FieldSpec], rows: Rows, outs: Sequence[Sequence[Bytes]]) -> None:
        """Each field's `outs` together have a place for each of the rows."""
        tasks = []
        for part, places, own in self._part_layout.split_rows(rows):
            for start in range(0, len(own), READ_ROWS) if fields and part not in self._on_gpu else ():
                some = slice(start, start + READ_ROWS)
                destinations = [_among(arrays, places[some]) for arrays in outs]
                tasks.append(functools.partial(_read_rows, self._parts[part], fields, own[some], destinations))
        _run(tasks)

    def _completed(self, columns: Sequence[FieldSpec], block: Block, rows: range | Rows) -> Block:
        fields = [
            (spec, values) for spec, values in zip(columns, block.columns, strict=True) if spec is not ROW_NUMBERS
        ]
        for part, places, own in self._part_layout.split_rows(as_rows(rows)) if self._on_gpu else ():
            if part in self._on_gpu:
                targets, index = upload(torch.from_numpy(np.stack([places, own])), self._device)
                gathered = _gpu_segment(self._parts[part]).gather([spec.name for spec, _ in fields], index)
                for (_, values), part_values in zip(fields, gathered, strict=True):
                    _put_on_gpu(values, targets, part_values)
        return block


class PartsSpanSource(SpanSource):
    """For varying fields, windows and packs. Their spans are those of the whole dataset, and may cross into a part."""

    def __init__(
        self, route: RouteToParts, description: Description, device: torch.device, projection: Projection
    ) -> None:
        super().__init__(route, description, device, projection)
        self._parts = route.parts
        self._part_layout = _layout_of(route)
        self._on_gpu = _mapped_on(device, route)
        schema = description.schema
        self._delivered = {*schema.by_name, *(spec.values.name for spec in schema.varying)} - projection.on_host

    def _read(self, columns: Sequence[Spans], outs: Sequence[Bytes]) -> None:
        reads: defaultdict[int, list[tuple[Spans, Bytes]]] = defaultdict(list)
        joins = []
        for spans, out in zip(columns, outs, strict=True):
            if not out.size:
                continue
            column = spans.column
            parts, starts, counts = self._part_layout.split_spans(column.name, spans.starts, spans.counts)
            is_in_order = bool((parts[1:] >= parts[:-1]).all())
            by_part = (out if is_in_order else np.empty_like(out)).reshape(-1, column.row_bytes)
            firsts, done = np.empty_like(starts), 0  # where each span is in `by_part`
            for part, places in places_by_part(parts):
                edges = done + offsets_of(counts[places])
                firsts[places], done = edges[:-1], edges[-1]
                if part not in self._on_gpu or column.name not in self._delivered:
                    reads[part].append((Spans(column, starts[places], counts[places]), by_part[edges[0] : done]))
            if not is_in_order:
                joins.append(functools.partial(copy_spans, by_part, firsts, counts, out))
        _run([functools.partial(self._read_part, part, *zip(*each, strict=True)) for part, each in reads.items()])
        for join in joins:
            join()

    def _read_part(self, part: int, columns: Sequence[Spans], outs: Sequence[Bytes]) -> None:
        description, route = self._parts[part]
        read_spans(route, description, columns, outs)
        for spans, out in zip(columns, outs, strict=True):
            if (first_values := self._part_layout.first_values.get(spans.column.name)) is not None:
                offsets = out.view(np.int64)
                offsets += first_values[part]

    def _block(self, columns: Sequence[FieldSpec], plan: Plan, tensors: dict[int, Tensor]) -> Block:
        for index, spans in enumerate(plan.spans if self._on_gpu else ()):
            if spans.column.name in self._delivered and tensors[index].numel():
                self._complete(tensors[index].view(-1, *spans.column.shape), spans)
        return super()._block(columns, plan, tensors)

    def _complete(self, values: Tensor, spans: Spans) -> None:
        parts, starts, counts = self._part_layout.split_spans(spans.column.name, spans.starts, spans.counts)
        firsts = offsets_of(counts)
        for part, places in places_by_part(parts):
            if part in self._on_gpu:
                index, targets = (span_index(each[places], counts[places], self._device) for each in (starts, firsts))
                _put_on_gpu(values, targets, *_gpu_segment(self._parts[part]).gather([spans.column.name], index))


def _layout_of(route: RouteToParts) -> Layout:
    return Layout([part.description.schema for part in route.parts])


def _mapped_on(device: torch.device, route: RouteToParts) -> set[int]:
    return {index for index, part in enumerate(route.parts) if part.route.on_gpu and device.type == "cuda"}


def _gpu_segment(part: PartRoute) -> GpuSegment:
    assert part.route.attachment is not None
    return cast(GpuSegment, part.route.attachment.segment)


def _run(tasks: Sequence[Callable[[], None]]) -> None:
    if len(tasks) == 1:  # as for every indexed sample
        tasks[0]()
    else:
        all_at_once(tasks)


def _among(arrays: Sequence[Bytes], places: Rows) -> list[Scattered]:
    """Ascending places in arrays that are taken end to end."""
    edges = offsets_of(list(map(len, arrays)))
    cuts = places.searchsorted(edges)
    within, cuts = places - edges[:-1].repeat(np.diff(cuts)), cuts.tolist()
    return [Scattered(array, within[cuts[index] : cuts[index + 1]]) for index, array in enumerate(arrays)]


def _read_rows(part: PartRoute, fields: Sequence[FieldSpec], rows: Rows, outs: Sequence[Sequence[Scattered]]) -> None:
    description, route = part
    if route.attachment is None or route.on_gpu:
        route.endpoint.read_rows_into(description.ref, fields, rows, [each for field in outs for each in field])
        return
    route.attachment.check()
    segment = route.attachment.segment
    segment.read_ahead([spec.name for spec in fields], rows)
    for spec, destinations in zip(fields, outs, strict=True):
        done = 0
        for array, places in destinations:
            segment.take(spec.name, rows[done : done + len(places)], taken := np.empty_like(array[: len(places)]))
            put_rows(array, places, taken)
            done += len(places)


def _put_on_gpu(values: Tensor, places: Tensor, rows: Tensor) -> None:
    as_words(values).index_copy_(0, places, as_words(rows))
