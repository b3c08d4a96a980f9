"""A dataset's fingerprints, from the digests of its columns' pieces.

Fingerprints are kept in users' checkpoints, so how they are made never changes. docs/storage.md defines it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import xxhash

from batchwell.protocol.schema import AnySpec, Schema, VaryingSpec
from batchwell.protocol.segments import Bytes

PIECE_BYTES = 1 << 20  # counted from the start of each column
DIGEST_BYTES = 16


class Fingerprints(NamedTuple):
    fixed: str  # or, where there are no fixed fields, the same as `varying`
    varying: str  # empty where there are no varying fields


def digest_of(piece: Bytes) -> bytes:
    return xxhash.xxh3_128_digest(piece.data)


def fingerprints_of(schema: Schema, digests: Mapping[str, bytes]) -> Fingerprints:
    """`digests` has, for each column, those of its pieces end to end."""
    varying = _hash(schema.rows, schema.varying, digests)
    return Fingerprints(_hash(schema.rows, schema.fields, digests) or varying, varying)


def _hash(rows: int, fields: Sequence[AnySpec], digests: Mapping[str, bytes]) -> str:
    if not fields:
        return ""
    # By name, since formats list the same arrays in different orders.
    fields = sorted(fields, key=lambda field: field.name)
    columns = [each for field in fields for each in (field.columns if isinstance(field, VaryingSpec) else [field])]
    return xxhash.xxh3_128_hexdigest(_canonical(rows, fields) + b"".join(digests[column.name] for column in columns))


def _canonical(rows: int, fields: Sequence[AnySpec]) -> bytes:
    return json.dumps([int(rows), list(map(_entry, fields))], separators=(",", ":")).encode()


def _entry(field: AnySpec) -> list[object]:
    shape = [size and int(size) for size in field.shape]
    entry: list[object] = [field.name, field.dtype.name, shape, _hashed_classes(field), bool(field.is_image)]
    if isinstance(field, VaryingSpec):
        entry += [int(field.kind), int(field.value_count), int(field.sample_rate or 0), field.image_mode]
    return entry


def _hashed_classes(field: AnySpec) -> tuple[str, ...]:
    return () if field.classes_are_metadata else field.classes or ()
