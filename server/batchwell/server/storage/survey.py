"""One pass over a finished segment, for its fingerprint and its fields' bounds.

Fingerprints are kept in users' checkpoints, so how they are made never changes. docs/storage.md defines it.
"""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from batchwell.protocol.dtypes import DType
from batchwell.protocol.schema import FieldSpec, Schema
from batchwell.protocol.segments import Bytes
from batchwell.server.parallel import in_parallel
from batchwell.server.storage.draft import Readable, cut

_PIECE_BYTES = 1 << 20  # part of the fingerprint's definition
_SPAN_BYTES = 8 * _PIECE_BYTES
_LOWEST, _HIGHEST = -(2**63), 2**64 - 1

Bounds = tuple[int, int]


class Survey(NamedTuple):
    fingerprint: str
    bounds: dict[str, Bounds]


def survey(schema: Schema, segment: Readable, advance: Callable[[int], None]) -> Survey:
    findings: dict[int, tuple[bytes, Bounds]] = {}

    def visit(index: int) -> None:
        field, span = tasks[index]
        digests, bounds = b"", (0, 0)
        with segment.read(span) as data:
            for piece in cut(slice(0, len(data)), _PIECE_BYTES):
                digests += xxhash.xxh3_128_digest(data[piece].data)
                if _has_bounds(field.dtype):  # while the piece is still in the core's cache
                    bounds = _widen(bounds, data[piece], field.dtype)
        advance(span.stop - span.start)
        findings[index] = digests, bounds

    # By name, since formats list the same arrays in different orders.
    fields = sorted(schema.fields, key=lambda field: field.name)
    tasks = [(field, span) for field in fields for span in cut(schema.spans[field.name], _SPAN_BYTES)]
    whole = xxhash.xxh3_128(_canonical(schema.rows, fields))
    bounds = {field.name: (0, 0) for field in schema.fields if _has_bounds(field.dtype)}
    in_parallel(visit, range(len(tasks)))
    for index, (field, _) in enumerate(tasks):
        digests, (low, high) = findings[index]
        whole.update(digests)
        if known := bounds.get(field.name):
            bounds[field.name] = min(known[0], low), max(known[1], high)
    return Survey(whole.hexdigest(), bounds)


def _canonical(rows: int, fields: list[FieldSpec]) -> bytes:
    entries = [
        [each.name, each.dtype.name, list(map(int, each.shape)), each.classes or [], bool(each.is_image)]
        for each in fields
    ]
    return json.dumps([int(rows), entries], separators=(",", ":")).encode()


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
