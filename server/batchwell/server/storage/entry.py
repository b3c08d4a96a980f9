"""The format of a cache file: a segment, then a record of what it holds, then a trailer.

docs/storage.md describes it. An entry of another version or release is rebuilt. Within a release, any change to the
format, or to what a reader gives for a file, needs a new VERSION.
"""

import base64
import json
import os
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import xxhash
from google.protobuf import json_format

from batchwell.protocol.description import Description
from batchwell.protocol.errors import ProtocolError
from batchwell.protocol.names import Names
from batchwell.server.storage.provenance import Provenance
from batchwell.v1 import batchwell_pb2 as pb

VERSION = 5

_MAGIC = b"BATCHWEL"
_TRAILER = struct.Struct("<16sQI8s")  # the record's hash and length, VERSION, _MAGIC
_LONGEST_RECORD = 1 << 30


class Unusable(Exception):
    """Why a file is not the entry that was looked for, in words that follow "the last entry"."""


@dataclass(frozen=True)
class Record:
    description: Description  # with no placement
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    names: Names
    part_digests: Mapping[str, bytes] = field(default_factory=dict)


def encode(record: Record, provenance: Provenance) -> bytes:
    """The bytes that follow the segment."""
    content = {
        "provenance": vars(provenance),
        "dataset": json_format.MessageToDict(record.description.to_proto()),
        "left_out": list(record.description.left_out.items()),  # the proto's map forgets the order
        "notes": record.notes,
        "warnings": record.warnings,
        "names": base64.b64encode(zlib.compress(record.names.data, level=1)).decode(),
        "part_digests": {column: digests.hex() for column, digests in record.part_digests.items()},
    }
    text = json.dumps(content).encode()
    return text + _TRAILER.pack(xxhash.xxh3_128_digest(text), len(text), VERSION, _MAGIC)


def decode(descriptor: int) -> tuple[Record, Provenance]:
    """Check everything but the segment's content, which only a pass over it can."""
    end = os.fstat(descriptor).st_size - _TRAILER.size
    trailer = os.pread(descriptor, _TRAILER.size, max(end, 0))
    if len(trailer) < _TRAILER.size or not trailer.endswith(_MAGIC):
        raise Unusable("was damaged")
    digest, length, version, _ = _TRAILER.unpack(trailer)
    if version != VERSION:
        raise Unusable("was in another release's format")
    text = os.pread(descriptor, length, end - length) if length <= min(end, _LONGEST_RECORD) else b""
    if xxhash.xxh3_128_digest(text) != digest:
        raise Unusable("was damaged")
    try:
        content = json.loads(text)
        info = json_format.ParseDict(content["dataset"], pb.DatasetInfo())
        description = replace(Description.from_proto(info), left_out=dict(content["left_out"]))
        names = Names(zlib.decompress(base64.b64decode(content["names"])))
        digests = {column: bytes.fromhex(text) for column, text in dict(content["part_digests"]).items()}
        record = Record(description, tuple(content["notes"]), tuple(content["warnings"]), names, digests)
        provenance = Provenance(**content["provenance"])
    except (ValueError, KeyError, TypeError, zlib.error, json_format.ParseError, ProtocolError):
        raise Unusable("was in another release's format") from None
    if description.schema.nbytes != end - length:
        raise Unusable("was damaged")
    return record, provenance
