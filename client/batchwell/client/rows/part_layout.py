"""Which parts of a dataset have which of its rows and values. It is arithmetic, and reads nothing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwell.protocol.schema import Schema
from batchwell.protocol.segments import Rows
from batchwell.protocol.segments.spans import offsets_of, rows_of_spans


class PartSpans(NamedTuple):
    """Spans of a whole column, cut so that each lies in one part. None is empty."""

    parts: Rows
    starts: Rows  # in that part's own column
    counts: Rows


class Layout:
    def __init__(self, parts: Sequence[Schema]) -> None:
        self._row_edges = offsets_of([part.rows for part in parts])
        self._edges: dict[str, Rows] = {}
        # By column of offsets: what to add to each part's, which count from 0.
        self.first_values: dict[str, Rows] = {}
        for specs in zip(*(part.varying for part in parts), strict=True):
            values, offsets = specs[0].values.name, specs[0].offsets.name
            self._edges[values] = self.first_values[offsets] = offsets_of([spec.value_count for spec in specs])
            self._edges[offsets] = np.append(self._row_edges[:-1], self._row_edges[-1] + 1)

    def split_rows(self, rows: Rows) -> Iterator[tuple[int, Rows, Rows]]:
        """Each part that has some of these rows, with their places among them and their numbers in the part."""
        for part, places in places_by_part(self._row_edges[1:].searchsorted(rows, "right")):
            yield part, places, rows[places] - self._row_edges[part]

    def split_spans(self, column: str, starts: Rows, counts: Rows) -> PartSpans:
        edges = self._edges.get(column, self._row_edges)
        starts, stops = starts[counts > 0], (starts + counts)[counts > 0]
        parts = edges[1:].searchsorted(starts, "right")
        if (stops > edges[parts + 1]).any():
            touched = edges[1:].searchsorted(stops, "left") - parts + 1
            parts = rows_of_spans(parts, touched)
            starts = np.maximum(starts.repeat(touched), edges[parts])
            stops = np.minimum(stops.repeat(touched), edges[parts + 1])
            kept = stops > starts  # a part may have no values
            parts, starts, stops = parts[kept], starts[kept], stops[kept]
        return PartSpans(parts, starts - edges[parts], stops - starts)


def places_by_part(parts: Rows) -> Iterator[tuple[int, Rows]]:
    """Each number that occurs, with the places where it does in ascending order."""
    sizes = np.bincount(parts)
    # NumPy sorts the narrowest integers by counting.
    order = parts.astype(np.min_scalar_type(len(sizes))).argsort(kind="stable")
    edges = offsets_of(sizes).tolist()
    for part in np.flatnonzero(sizes).tolist():
        yield part, order[edges[part] : edges[part + 1]]
