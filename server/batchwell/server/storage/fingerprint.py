"""Finding a segment's fingerprints and its fields' bounds, as far as possible while it is written."""

import math
import threading
from collections.abc import Callable, Iterator

import numpy as np

from batchwell.protocol.dtypes import DType
from batchwell.protocol.fingerprint import PIECE_BYTES, Fingerprints, digest_of, fingerprints_of
from batchwell.protocol.schema import AnySpec, Kind, Schema
from batchwell.protocol.segments import Bytes
from batchwell.server.parallel import in_parallel
from batchwell.server.storage.writer import Readable, cut

_LOWEST, _HIGHEST = -(2**63), 2**64 - 1

Bounds = tuple[int, int]


class Fingerprinter:
    def __init__(self, schema: Schema) -> None:
        numbers: dict[str, AnySpec] = {field.name: field for field in schema.fields} | {
            field.values.name: field for field in schema.varying if field.kind is Kind.ARRAY
        }
        self._bounded = {column: field for column, field in numbers.items() if _has_bounds(field.dtype)}
        self.bounds = {field.name: (0, 0) for field in self._bounded.values()}
        self._schema = schema
        self._digests: dict[int, bytes] = {}  # by the piece's offset
        self._lock = threading.Lock()

    def update(self, name: str, offset: int, data: Bytes) -> None:
        """Take in the pieces that lie wholly in these final bytes of a column. Safe on any thread."""
        for piece in self._pieces(name, offset):
            if piece.stop > offset + len(data):
                return
            values = data[piece.start - offset : piece.stop - offset]
            self._digests[piece.start] = digest_of(values)
            if field := self._bounded.get(name):
                low, high = _widen(self.bounds[field.name], values, field.dtype)
                with self._lock:
                    known = self.bounds[field.name]
                    self.bounds[field.name] = min(low, known[0]), max(high, known[1])

    def finish(self, segment: Readable, advance: Callable[[int], None]) -> Fingerprints:
        """Read the pieces that were not seen, which completes `bounds`, and return the fingerprints."""
        pieces = [(name, piece) for name in self._schema.columns for piece in self._pieces(name)]

        def read(unseen: tuple[str, slice]) -> None:
            name, piece = unseen
            with segment.read(piece) as data:
                self.update(name, piece.start, data)
            advance(piece.stop - piece.start)

        in_parallel(read, [(name, piece) for name, piece in pieces if piece.start not in self._digests])
        digests = {
            name: b"".join(self._digests[piece.start] for piece in self._pieces(name)) for name in self._schema.columns
        }
        return fingerprints_of(self._schema, digests)

    def _pieces(self, name: str, offset: int = 0) -> Iterator[slice]:
        """Those of a column that start at or after `offset`."""
        column = self._schema.spans[name]
        start = max(offset + (column.start - offset) % PIECE_BYTES, column.start)
        return cut(slice(start, column.stop), PIECE_BYTES)


def _has_bounds(dtype: DType) -> bool:
    return dtype.is_integer or dtype.name in ("float64", "complex128")


def _widen(bounds: Bounds, piece: Bytes, dtype: DType) -> Bounds:
    low, high = bounds
    if dtype.is_integer:
        values, limits = piece.view(dtype.carrier), np.iinfo(dtype.carrier)
        # Pixels reach their type's limits in the first piece, and then cost nothing.
        return (
            low if low == limits.min else min(low, int(values.min())),
            high if high == limits.max else max(high, int(values.max())),
        )
    values = piece.view(np.float64)
    least, most = values.min(), values.max()
    if not (math.isfinite(least) and math.isfinite(most)):
        finite = values[np.isfinite(values)]
        least, most = finite.min(initial=0), finite.max(initial=0)
    return max(min(low, math.floor(least)), _LOWEST), min(max(high, math.ceil(most)), _HIGHEST)
