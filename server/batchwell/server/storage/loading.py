"""Loading a plan: each shard's reader is handed buffers that check, convert and place its values."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.errors import InputError
from batchwell.server.formats.buffers import OutputBuffer, RowFilter, every_row
from batchwell.server.formats.tiles import Region, copy, shape_of
from batchwell.server.formats.times import NAT
from batchwell.server.parallel import in_parallel
from batchwell.server.planning.axes import FIRST
from batchwell.server.planning.casting import UnfitValue, as_numbers, cast
from batchwell.server.planning.columns import Diagnostics, Piece, Shard
from batchwell.server.planning.extents import Extents
from batchwell.server.planning.fields import Field
from batchwell.server.planning.plan import Plan, reader_diagnostics
from batchwell.server.storage.reordering import ReorderBuffer
from batchwell.server.storage.sink import Sink
from batchwell.server.storage.varying import ScatteringSink, store_extents


def load(plan: Plan, sink: Sink, only: str | None = None, wanted: Mapping[str, range] | None = None) -> Diagnostics:
    """Write every element of all fields, or of the one named. Returns the plan's diagnostics and what loading found.

    `wanted` has the rows of each column of values that must be written. Others are written where a reader gives them.
    """
    fields = [field for field in plan.fields if only in (None, field.spec.name)]
    state = _LoadState()
    buffers: dict[Shard, dict[str, OutputBuffer]] = defaultdict(dict)
    held: list[ReorderBuffer] = []
    for field in fields:
        rows = None if wanted is None else wanted[_column_name(field)]
        if field.extents:
            outputs = _buffers_of_values(field, field.extents, sink, state, rows)
        else:
            outputs = _buffers_of_rows(field, sink, state, rows, held)
        for piece, output in outputs:
            buffers[piece.shard][piece.array.name] = output
    _read_shards(buffers, state)
    for buffer in held:
        for region, values in buffer.reordered():
            with sink.block(buffer.name, region) as block:
                copy(block, values)

    from_readers = reader_diagnostics(plan.shards)
    notes = [*plan.notes, *_notes_on_nan(fields, state), *from_readers.notes]
    warnings = [*plan.warnings, *_warnings_of_nat(fields, state), *from_readers.warnings]
    return Diagnostics(dict(plan.left_out), list(dict.fromkeys(notes)), list(dict.fromkeys(warnings)))


class _LoadState:
    """What the threads of one load share."""

    def __init__(self) -> None:
        # A reader reports any error as damage to its file, so the original of a storage error is kept here.
        self.errors: list[BaseException] = []
        self.nan_counts: Counter[str] = Counter()  # by stored column
        self.nat_counts: Counter[str] = Counter()  # by column
        self.lock = threading.Lock()

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.errors.append(error)
            raise


def _read_shards(buffers: Mapping[Shard, Mapping[str, OutputBuffer]], state: _LoadState) -> None:
    def read(shard: Shard) -> None:
        try:
            shard.read(buffers[shard])
        except BaseException as error:
            state.errors.append(error)

    in_parallel(read, (shard for shard in buffers if not state.errors))
    if state.errors:
        raise state.errors[0]


def _buffers_of_rows(
    field: Field, sink: Sink, state: _LoadState, wanted: range | None, held: list[ReorderBuffer]
) -> Iterator[tuple[Piece, OutputBuffer]]:
    """Give a buffer for each wanted piece of a fixed field. `held` gains the columns that wait to be put in order."""
    for index, column in enumerate(field.columns):
        destination, wants = sink, _within(wanted)
        if column.order is not None:
            destination = reordering = ReorderBuffer(field, index, wanted or range(len(column.order)))
            wants = every_row if wanted is None else reordering.wants
            held.append(reordering)
        for piece in column.pieces:
            if wants(piece.first_row, piece.first_row + piece.array.shape[piece.axis]):
                yield piece, _PieceBuffer(field, index, piece, destination, state, wants)


def _buffers_of_values(
    field: Field, extents: Extents, sink: Sink, state: _LoadState, wanted: range | None
) -> Iterator[tuple[Piece, OutputBuffer]]:
    """Store a varying field's offsets, and give a buffer for each wanted piece's values."""
    spec, (column,) = extents.spec(field.spec), field.columns
    store_extents(spec, extents, sink)
    wants = _within(wanted)
    if column.order is not None:
        values = range(spec.value_count) if wanted is None else wanted
        sink = scattering = ScatteringSink(sink, extents, column.order, spec.values.dtype.carrier, values)
        wants = every_row if wanted is None else scattering.wants
    for piece in column.pieces:
        offsets = extents.source_offsets[piece.first_row : piece.first_row + piece.array.shape[0] + 1]
        if wants(int(offsets[0]), int(offsets[-1])):
            yield piece, _ValuesBuffer(replace(field, spec=spec.values), piece, sink, state, wants, offsets)


def _within(wanted: range | None) -> RowFilter:
    if wanted is None:
        return every_row
    return lambda start, stop: max(start, wanted.start) < min(stop, wanted.stop)


class _PieceBuffer(OutputBuffer):
    """One shard's rows of a field, or of one column of a stack, with the axes and type that they have in the file."""

    def __init__(
        self, field: Field, column_index: int, piece: Piece, sink: Sink, state: _LoadState, wants: RowFilter
    ) -> None:
        self._field = field
        self._column_index = column_index
        self._piece = piece
        self._sink = sink
        self._state = state
        self._wants = wants  # by the rows of all shards
        self._encode = field.coding.encoders.get(piece) if field.coding else None
        axes = range(len(piece.array.shape))
        self.order = tuple(axes) if piece.axis == FIRST else (axes[-1], *axes[:-1])

    def wants(self, region: Region) -> bool:
        piece = self._piece
        if piece.axis != FIRST and len(region) < len(self.order):
            return True
        rows = region[piece.axis]
        return self._wants(piece.first_row + rows.start, piece.first_row + rows.stop)

    @contextmanager
    def block(self, region: Region) -> Iterator[NDArray[Any]]:
        if self._state.errors:
            raise InputError("The load was stopped.")
        is_stored_as_read = self._encode is None and self._piece.array.buffer_dtype == self._field.spec.dtype
        with ExitStack() as stack:
            with self._state.recording_errors():
                block = stack.enter_context(self._stored(region) if is_stored_as_read else self._converted(region))
            yield block
            with self._state.recording_errors():
                self._inspect(block)
                stack.close()

    @contextmanager
    def _converted(self, region: Region) -> Iterator[NDArray[Any]]:
        """A temporary block, whose values are then stored in the field's type."""
        piece, field = self._piece, self._field
        values = np.empty(shape_of(region), piece.array.dtype.carrier)
        yield values
        values = as_numbers(values, piece.array.dtype)
        try:
            values = cast(self._encode(values) if self._encode else values, field.spec.dtype, may_round=field.may_round)
        except UnfitValue as unfit:
            row = self._row_at(region[piece.axis].start + int(unfit.index[piece.axis]))
            raise InputError(f"{piece} holds {unfit.value!r} in row {row:,}, {unfit.complaint}") from None
        with self._stored(region) as block:
            copy(block, values)

    @contextmanager
    def _stored(self, region: Region) -> Iterator[NDArray[Any]]:
        """The sink's own block, viewed with the piece's axes."""
        piece, field = self._piece, self._field
        rows, *within = region if piece.axis == FIRST else (region[-1], *region[:-1])
        rows = slice(piece.first_row + rows.start, piece.first_row + rows.stop)
        if field.is_stack:
            within = [slice(self._column_index, self._column_index + 1)]
        with self._sink.block(field.spec.name, (rows, *within[: len(field.spec.shape)])) as block:
            if field.is_stack or math.prod(field.spec.shape) == 1:  # one value a row, whatever axes of length 1 it has
                block = block[(slice(None), *[0] * (block.ndim - 1), *[None] * (len(region) - 1))]
            yield block if piece.axis == FIRST else np.moveaxis(block, 0, -1)

    def _row_at(self, index: int) -> int:
        return index

    def _inspect(self, values: NDArray[Any]) -> None:
        """Normalise booleans, and count missing values."""
        state = self._state
        if values.dtype == bool:  # a file may say true with any byte but 0, and torch only with 1
            np.minimum(values.view(np.uint8), 1, out=values.view(np.uint8))
        elif self._piece.array.marks_missing and values.dtype == np.int64:
            count = int(np.count_nonzero(values == NAT))
            with state.lock:
                state.nat_counts[self._field.columns[self._column_index].name] += count
        elif self._piece.array.marks_missing:
            count = int(np.count_nonzero(np.isnan(values)))
            with state.lock:
                state.nan_counts[self._field.spec.name] += count


class _ValuesBuffer(_PieceBuffer):
    """One shard's values of a varying field. `offsets` are those of its rows among the values of all shards."""

    def __init__(
        self, field: Field, piece: Piece, sink: Sink, state: _LoadState, wants: RowFilter, offsets: NDArray[np.int64]
    ) -> None:
        super().__init__(field, 0, piece, sink, state, wants)
        self._offsets = offsets
        self._start, self._stop = int(offsets[0]), int(offsets[-1])

    def wants(self, region: Region) -> bool:
        return self._wants(self._start + region[0].start, self._start + region[0].stop)

    @contextmanager
    def _stored(self, region: Region) -> Iterator[NDArray[Any]]:
        start, stop = self._start + int(region[0].start), self._start + int(region[0].stop)
        if not self._start <= start <= stop <= self._stop:  # it would overwrite another shard's values
            raise InputError(f"{self._piece} holds more values than its lengths say. The file is damaged or changing.")
        if start == stop:
            yield np.empty(0, self._field.spec.dtype.carrier)
            return
        with self._sink.block(self._field.spec.name, (slice(start, stop),)) as block:
            yield block

    def _row_at(self, index: int) -> int:
        return int(self._offsets.searchsorted(self._start + index, "right")) - 1


def _column_name(field: Field) -> str:
    return field.extents.spec(field.spec).values.name if field.extents else field.spec.name


def _notes_on_nan(fields: Sequence[Field], state: _LoadState) -> list[str]:
    return [
        f"{field.spec.name!r} has {count:,} missing {'values' if count > 1 else 'value'}, stored as NaN."
        for field in fields
        if (count := state.nan_counts[_column_name(field)])
    ]


def _warnings_of_nat(fields: Sequence[Field], state: _LoadState) -> list[str]:
    """These are warnings because NaT is far from any time, and would wreck a mean or a gradient."""
    return [
        f"{column.name!r} has {count:,} missing {'times' if count > 1 else 'time'} (NaT), stored as -2^63."
        for field in fields
        for column in field.columns
        if (count := state.nat_counts[column.name])
    ]
