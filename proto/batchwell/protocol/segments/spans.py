"""Spans: runs of consecutive rows of a column, given as their first rows and their counts."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchwell.protocol.segments import Bytes, Rows

_MOST_INDEXED_ROWS = 24  # in a span on average. Up to here an index of every row is quickest.
_LEAST_SLICED_BYTES = 16 << 10  # in a span on average. From here a copy for each span is.
_CHUNKS_IN_A_SPAN = 6  # on average


def offsets_of(counts: ArrayLike) -> NDArray[np.int64]:
    """Where each span starts when they are laid end to end, and then where the last one ends."""
    offsets = np.zeros(np.size(counts) + 1, np.int64)
    np.cumsum(counts, dtype=np.int64, out=offsets[1:])
    return offsets


def rows_of_spans(starts: Rows, counts: Rows) -> Rows:
    """The number of every row, span after span."""
    rows = np.repeat(starts - (counts.cumsum() - counts), counts)
    rows += np.arange(len(rows))
    return rows


def copy_spans(column: Bytes, starts: Rows, counts: Rows, out: Bytes) -> None:
    """Copy spans of `column`, of shape (rows, bytes), end to end into `out`, which is C-contiguous."""
    if not out.size:
        return
    target = out.reshape(-1, column.shape[1])
    if out.size >= len(counts) * _LEAST_SLICED_BYTES:
        done = 0
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            target[done : done + count] = column[start : start + count]
            done += count
    elif (counts == counts[0]).all():
        out.reshape(-1)[:] = _windows(column, int(counts[0]))[starts].view(np.uint8)
    elif len(target) <= len(counts) * _MOST_INDEXED_ROWS:
        column.take(rows_of_spans(starts, counts), axis=0, out=target, mode="clip")
    else:
        _copy_in_chunks(column, starts, counts, target)


def put_rows(out: Bytes, places: Rows, rows: Bytes) -> None:
    """`out[places] = rows`, which NumPy does quicker where a row is a single item."""
    if width := out.shape[1]:
        item = np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")
        out.view(item)[:, 0][places] = rows.view(item)[:, 0]


def _copy_in_chunks(column: Bytes, starts: Rows, counts: Rows, target: Bytes) -> None:
    """Cover the spans with chunks of one size, which NumPy copies all at once. A span's last chunk overlaps another.

    Spans shorter than a chunk are copied row by row.
    """
    size = len(target) // (len(counts) * _CHUNKS_IN_A_SPAN)
    places, is_short = counts.cumsum() - counts, counts < size
    chunks = np.where(is_short, 0, -(-counts // size))
    within = np.minimum(rows_of_spans(np.zeros_like(chunks), chunks) * size, (counts - size).repeat(chunks))
    _windows(target, size)[places.repeat(chunks) + within] = _windows(column, size)[starts.repeat(chunks) + within]
    short = counts[is_short]
    _windows(target, 1)[rows_of_spans(places[is_short], short)] = _windows(column, 1)[
        rows_of_spans(starts[is_short], short)
    ]


def _windows(column: Bytes, size: int) -> NDArray[np.void]:
    """A view whose item i is `size` rows from row i. Index it: `take` would first copy all the overlapping items."""
    kind = np.dtype((np.void, size * column.shape[1]))
    return np.ndarray((len(column) - size + 1,), kind, column, 0, (column.shape[1],))
