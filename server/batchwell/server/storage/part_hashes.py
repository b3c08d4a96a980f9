"""The hashes by which a trainer joins parts: the digests that make the whole's fingerprints, and those of PartInfo.

A piece of the fingerprint belongs to the part in which it starts, so a part also reads a tail beyond its own rows.
The servers that hold those rows hash them too. So a trainer can tell that the fingerprint is of what is really served.
"""

import json
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from batchwell.protocol.fingerprint import PIECE_BYTES, digest_of, fingerprints_of
from batchwell.protocol.parts import PartInfo
from batchwell.protocol.segments import Bytes
from batchwell.server.parallel import in_parallel
from batchwell.server.planning.columns import Column
from batchwell.server.planning.cutting import Cut
from batchwell.server.planning.plan import Plan
from batchwell.server.sources.options import ReadOptions
from batchwell.server.storage.writer import Readable

_LEAST_OVERLAP_BYTES = 64 << 10  # with the next part, in each column

Tails = Callable[[str], Bytes]  # by column


def tail_bytes(cut: Cut) -> dict[str, int]:
    """How far past the part's end each column must be read."""
    index = cut.part.index
    edges = {name: cut.byte_edges(name) for name in cut.spans}
    return {name: _read_up_to(edges[name], index) - edges[name][index + 1] for name in edges}


def part_digests(cut: Cut, segment: Readable, tails: Tails, beat: Callable[[], None]) -> dict[str, bytes]:
    """By column, the digests of the whole's pieces that start in this part."""
    schema = cut.plan.schema
    starts = {name: _piece_starts(span, schema.columns[name].row_bytes) for name, span in cut.spans.items()}
    found: dict[tuple[str, int], bytes] = {}

    def hash_piece(piece: tuple[str, int]) -> None:
        name, start = piece
        column = cut.schema.spans[name]
        first = column.start + start - cut.spans[name].start * schema.columns[name].row_bytes
        with segment.read(slice(first, min(first + PIECE_BYTES, column.stop))) as own:
            rest = tails(name)[: PIECE_BYTES - len(own)]
            found[piece] = digest_of(np.concatenate([own, rest]) if len(rest) else own)
        beat()

    in_parallel(hash_piece, ((name, start) for name in starts for start in starts[name]))
    digests = {name: b"".join(found[name, start] for start in starts[name]) for name in starts}
    is_last = cut.rows.stop == schema.rows  # and so it has the last offset too
    for name, values in _extent_columns(cut.plan):
        digests[name] = _digests(values, range(cut.rows.start, len(values) if is_last else cut.rows.stop))
    return digests


def part_info(cut: Cut, segment: Readable, tails: Tails) -> PartInfo:
    part, digests = cut.part, defaultdict[int, bytes](bytes)
    for name in sorted(cut.spans):
        edges, column = cut.byte_edges(name), cut.schema.spans[name]
        for other in range(part.count):
            earlier, later = sorted((other, part.index))
            size = min(_read_up_to(edges, earlier), edges[later + 1]) - edges[later]
            if size > 0 and other > part.index:
                digests[other] += digest_of(tails(name)[edges[other] - edges[part.index + 1] :][:size])
            elif size > 0 and other < part.index:
                with segment.read(slice(column.start, column.start + size)) as values:
                    digests[other] += digest_of(values)
    overlaps = {other: xxhash.xxh3_128_hexdigest(each) for other, each in digests.items()}
    return PartInfo(part.index, part.count, cut.plan.schema.rows, _source_hash(cut.plan), overlaps)


def _source_hash(plan: Plan) -> str:
    """It holds no folder and no time, which differ between a dataset's copies."""
    schema = plan.schema
    digests = dict.fromkeys(schema.columns, b"")
    digests |= {name: _digests(values, range(len(values))) for name, values in _extent_columns(plan)}
    classes = {name: field.classes for name, field in schema.all_fields.items()}  # a fingerprint may lack them
    orders = {
        column.name: _digests(column.order, range(len(column.order))).hex()
        for field in plan.fields
        for column in field.columns
        if column.order is not None
    }
    arrays = {column.name: _arrays(column) for field in plan.fields for column in field.columns}
    # Only those that were given, so that a release with more options agrees.
    defaults = asdict(ReadOptions())
    options = {name: value for name, value in asdict(plan.options).items() if value != defaults[name]}
    sizes = sorted(_file_sizes(plan))
    facts = [fingerprints_of(schema, digests), classes, orders, plan.names.info.hash, sizes, arrays, options]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())


def _arrays(column: Column) -> list[tuple[str, str]]:
    """Which array of which shard each piece is. Shards often have one size, and a lone file may have any name."""
    is_sharded = len(column.pieces) > 1
    return [(os.path.basename(piece.shard.label) if is_sharded else "", piece.array.name) for piece in column.pieces]


def _file_sizes(plan: Plan) -> Iterator[int]:
    """Not of the files that a map-style dataset opened, which may be any of its machine's."""
    for shard in plan.shards:
        for path in (shard.path, *shard.contents.files) if shard.path else ():
            with suppress(OSError):
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    yield status.st_size


def _extent_columns(plan: Plan) -> Iterator[tuple[str, NDArray[np.int64]]]:
    """The whole's offsets and sizes, which planning measured."""
    for field in plan.fields:
        if extents := field.extents:
            spec = extents.spec(field.spec)
            yield spec.offsets.name, extents.offsets
            if spec.sizes and extents.sizes is not None:
                yield spec.sizes.name, extents.sizes


def _digests(column: NDArray[Any], rows: range) -> bytes:
    data = np.ascontiguousarray(column).reshape(-1).view(np.uint8)
    starts = _piece_starts(rows, len(data) // len(column))
    return b"".join(digest_of(data[start : start + PIECE_BYTES]) for start in starts)


def _piece_starts(rows: range, row_bytes: int) -> range:
    """Those within these rows, in bytes from the start of the whole column."""
    start = rows.start * row_bytes
    return range(start + -start % PIECE_BYTES, rows.stop * row_bytes, PIECE_BYTES)


def _read_up_to(edges: Sequence[int], index: int) -> int:
    """Where the server of this part stops reading a column."""
    start, stop = edges[index : index + 2]
    starts = _piece_starts(range(start, stop), 1)
    last_piece_stop = min(starts[-1] + PIECE_BYTES, edges[-1]) if starts else stop
    return max(last_piece_stop, min(stop + _LEAST_OVERLAP_BYTES, edges[min(index + 2, len(edges) - 1)]))
