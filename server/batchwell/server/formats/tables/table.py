"""What the reader of a table format provides: a schema, and batches of Arrow columns."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from batchwell.protocol.errors import InputError
from batchwell.server.formats.buffers import RowFilter, every_row
from batchwell.server.formats.tables.column_types import Column
from batchwell.server.parallel import in_parallel

Part = tuple[int, Iterator[pa.RecordBatch]]  # a first row, and batches that are read lazily
Visit = Callable[[int, pa.RecordBatch], None]
Filters = Sequence[tuple[str, RowFilter]]  # the rows that are wanted of each column, which may be named several times


@dataclass(frozen=True)
class Table:
    path: Path | str  # what messages call it
    schema: pa.Schema
    rows: int
    parts: Callable[[Sequence[str]], Iterator[Part]]  # of these columns, in order; any thread may read one
    # Where known without reading: how many values a column has, items of lists included, and how many nulls.
    counts: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    as_written: "Table | None" = None  # every column as unchanged text, for a format whose `parts` parse it
    verbatim: "Table | None" = None  # likewise, with nothing trimmed or escaped, for columns served as text
    varying: Collection[str] = ()  # lists that are known to be varying fields without reading them
    # These three become the attributes of `Array` with like names.
    why_not_numbers: Mapping[str, str] = field(default_factory=dict)
    zero_padded: Collection[str] = ()
    strings_are_text: bool = False
    # Where a part can be passed over without reading it: each one's first row, and then `rows`.
    edges: Sequence[int] = ()

    @classmethod
    def in_memory(cls, label: str, table: pa.Table) -> "Table":
        def parts(names: Sequence[str]) -> Iterator[Part]:
            yield 0, iter(table.select(names).to_batches(1 << 20))

        return cls(label, table.schema, table.num_rows, parts)

    def batches(self, columns: Sequence[Column]) -> Iterator[tuple[int, pa.RecordBatch]]:
        for part in self.parts(roots_of(columns)):
            yield from _numbered_batches(part)

    def for_each_batch(self, names: Sequence[str], visit: Visit) -> None:
        """Call `visit` with each batch of these columns and its first row, on every core. Each row comes once."""
        self.for_each_wanted_batch([(name, every_row) for name in names], visit)

    def for_each_wanted_batch(self, filters: Filters, visit: Visit) -> None:
        """Likewise, but a batch may lack the columns that want none of its rows, or be left out."""
        spans: list[tuple[int, int]] = []

        def visit_part(part: Part) -> None:
            for start, batch in self._checked_batches(part, filters, spans):
                visit(start, batch)

        if filters:
            in_parallel(visit_part, self._wanted_parts(filters))
            self._check_coverage(spans, filters)

    def wanted_batches(self, name: str, wants: RowFilter) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Of one column, in order and on this thread."""
        filters = [(name, wants)]
        spans: list[tuple[int, int]] = []
        for part in self._wanted_parts(filters):
            yield from self._checked_batches(part, filters, spans)
        self._check_coverage(spans, filters)

    def _checked_batches(
        self, part: Part, filters: Filters, spans: list[tuple[int, int]]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """The wanted ones. `spans` gains the rows of all that were read."""
        for start, batch in _numbered_batches(part):
            if (stop := start + batch.num_rows) > self.rows:
                raise self.inconsistent()
            spans.append((start, stop))
            if _is_wanted(filters, start, stop):
                yield start, batch

    def _wanted_parts(self, filters: Filters) -> Iterator[Part]:
        """Columns differ in the rows that they want, so each part has only those that want some of its own."""
        if not self.edges:
            yield from self.parts(list(dict.fromkeys(name for name, _ in filters)))
            return
        spans_by_names: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)
        for start, stop in itertools.pairwise(self.edges):
            if start < stop and (names := dict.fromkeys(name for name, wants in filters if wants(start, stop))):
                spans_by_names[tuple(names)][start] = stop
        for columns, stops in spans_by_names.items():
            for start, batches in self.parts(list(columns)):
                if start in stops:
                    yield start, _while_wanted(batches, start, stops[start], filters)

    def _check_coverage(self, spans: Sequence[tuple[int, int]], filters: Filters) -> None:
        edges = [0, *itertools.chain.from_iterable(sorted(spans)), self.rows]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):  # the gaps
            if start > stop or (start < stop and _is_wanted(filters, start, stop)):
                raise self.inconsistent()

    def inconsistent(self) -> InputError:
        return InputError(f"{self.path}: it is corrupt, or changed while it was read. Copy or save it again.")


def roots_of(columns: Sequence[Column]) -> list[str]:
    """The table's own columns that hold these."""
    return list(dict.fromkeys(column.path[0] for column in columns))


def _numbered_batches(part: Part) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Each batch that has rows, with its first row."""
    start, batches = part
    for batch in batches:
        if batch.num_rows:
            yield start, batch
        start += batch.num_rows


def _is_wanted(filters: Filters, start: int, stop: int) -> bool:
    return any(wants(start, stop) for _, wants in filters)


def _while_wanted(
    batches: Iterator[pa.RecordBatch], start: int, stop: int, filters: Filters
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch
        start += batch.num_rows
        if start < stop and not _is_wanted(filters, start, stop):
            return
