"""A table's columns as text: each cell's UTF-8, as it is written."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchwell.protocol.segments.spans import offsets_of
from batchwell.server.formats.buffers import OutputBuffer, RowFilter, every_row
from batchwell.server.formats.interface import Array, Unservable, text_array, text_key
from batchwell.server.formats.tables.column_types import Column, flatten, leaves
from batchwell.server.formats.tables.table import Table
from batchwell.server.formats.varying import put_values, utf8


class Texts:
    """Measures a column when its sizes are first asked for, and stores its bytes."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._cells = table.verbatim or table
        self._columns = {each.name: each for each in leaves(self._cells.schema, {}) if not each.shape and not each.unit}
        self._offsets: dict[str, NDArray[np.int64]] = {}
        self._missing: dict[str, int] = {}
        self._faults: dict[str, tuple[int, Unservable]] = {}  # the first row that is not Unicode
        self._lock = threading.Lock()

    def array(self, name: str) -> Array | None:
        if name not in self._columns:
            return None
        return text_array(text_key(name), self._table.rows, partial(self._sizes, name))

    def read(self, outputs: Mapping[str, OutputBuffer]) -> None:
        """Fill those of the buffers that are for text."""
        columns = [column for name, column in self._columns.items() if text_key(name) in outputs]

        def store(column: Column, start: int, cells: pa.Array) -> None:
            content, offsets = _content(cells)
            expected = self._offsets[column.name][start : start + len(offsets)]
            if not np.array_equal(offsets, expected - expected[0]):
                raise self._table.inconsistent()
            put_values(outputs[text_key(column.name)], int(expected[0]), content)

        self._visit(
            [(each, outputs[text_key(each.name)].row_filter(self._offsets[each.name])) for each in columns], store
        )

    def _sizes(self, name: str) -> NDArray[np.int64]:
        if name not in self._offsets:
            column = self._columns[name]
            # Where all strings are text, one pass measures them all.
            is_usual = self._table.strings_are_text and column.is_text
            self._measure([each for each in self._columns.values() if each.is_text] if is_usual else [column])
        if name in self._faults:
            raise self._faults[name][1]
        note = f"{name!r} has {self._missing[name]:,} missing, served as empty text."
        if self._missing[name] and note not in self._table.notes:
            self._table.notes.append(note)
        return np.diff(self._offsets[name])

    def _measure(self, columns: Sequence[Column]) -> None:
        sizes = {column.name: np.zeros(self._table.rows, np.int64) for column in columns}
        self._missing |= dict.fromkeys(sizes, 0)

        def measure(column: Column, start: int, cells: pa.Array) -> None:
            sizes[column.name][start : start + len(cells)] = pc.binary_length(cells).fill_null(0).to_numpy()
            fault = _first_fault(cells, start)
            with self._lock:
                self._missing[column.name] += cells.null_count
                if fault and fault[0] <= self._faults.get(column.name, fault)[0]:
                    self._faults[column.name] = fault

        self._visit([(column, every_row) for column in columns], measure)
        self._offsets |= {name: offsets_of(each) for name, each in sizes.items()}

    def _visit(
        self, columns: Sequence[tuple[Column, RowFilter]], visit: Callable[[Column, int, pa.Array], None]
    ) -> None:
        def visit_batch(start: int, batch: pa.RecordBatch) -> None:
            for column, wants in columns:
                if wants(start, start + batch.num_rows):
                    visit(column, start, flatten(column, batch, start).cast(pa.large_string()))

        self._cells.for_each_wanted_batch([(column.path[0], wants) for column, wants in columns], visit_batch)


def _content(cells: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes of large strings, and where each starts in them."""
    cells = cells.fill_null("")  # Arrow lets a null keep bytes
    _, offsets, content = cells.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset)
    return np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def _first_fault(cells: pa.Array, start: int) -> tuple[int, Unservable] | None:
    try:
        cells.validate(full=True)
    except pa.ArrowInvalid:
        for row, cell in enumerate(cells.view(pa.large_binary()).to_pylist(), start):
            try:
                utf8(cell or b"", row)
            except Unservable as fault:
                return row, fault
        raise
    return None
