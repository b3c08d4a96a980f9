"""Checking that servers hold the parts of one dataset, and describing it as a single server would."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from batchwell.protocol.description import Description
from batchwell.protocol.errors import DatasetChanged, ProtocolError
from batchwell.protocol.fingerprint import DIGEST_BYTES, PIECE_BYTES, fingerprints_of
from batchwell.protocol.names import NamesInfo
from batchwell.protocol.parts import PartInfo
from batchwell.protocol.schema import Schema

_SAME_SOURCE = "Start every server with the same files, the same options and the same N in --part I/N."


class ServedPart(NamedTuple):
    address: str
    description: Description
    part: PartInfo

    def __str__(self) -> str:
        return f"{self.address} ({self.part} of {self.part.total_rows:,} rows)"

    @property
    def whole(self) -> tuple[object, ...]:
        """What all parts of a dataset have in common."""
        schema, part = self.description.schema, self.part
        varying = tuple(replace(spec, value_count=0) for spec in schema.varying)
        return part.count, part.total_rows, part.source_hash, schema.fields, varying


def by_index(served: Mapping[str, Description]) -> dict[int, list[ServedPart]]:
    """Each part's replicas, from the servers' descriptions by address. Raises DatasetChanged for one that misfits."""
    parts = [ServedPart(address, each, each.part) for address, each in served.items() if each.part]
    ((commonest, _),) = Counter(each.whole for each in parts).most_common(1)
    model = next(each for each in parts if each.whole == commonest)
    if whole := [address for address, each in served.items() if not each.part]:
        raise DatasetChanged(
            f"{whole[0]} serves a whole dataset as {model.description.name!r}, beside {model}. "
            "Start it with --part too, or leave it out."
        )
    replicas: dict[int, list[ServedPart]] = {}
    for each in parts:
        if each.whole != commonest:
            raise DatasetChanged(f"{each} is not of the same dataset as {model}: {_why(each, model)}. {_SAME_SOURCE}")
        first, *_ = replicas[each.part.index] = [*replicas.get(each.part.index, ()), each]
        if (each.description.full_fingerprint, each.part) != (first.description.full_fingerprint, first.part):
            raise DatasetChanged(
                f"{first.address} and {each.address} both serve {each.part}, with different values. {_SAME_SOURCE}"
            )
    return replicas


def check_overlaps(parts: Sequence[ServedPart]) -> None:
    """Each server has read a little of later parts, which tells apart sources of the same size and shape."""
    disputes = {
        (min(index, other), max(index, other))
        for index, served in enumerate(parts)
        for other, digest in served.part.overlaps.items()
        if parts[other].part.overlaps.get(index) != digest
    }
    if len(disputes) == 1:
        ((one, other),) = disputes
        raise DatasetChanged(f"{parts[one]} and {parts[other]} read different values for the same rows. {_SAME_SOURCE}")
    if disputes:
        ((odd, _),) = Counter(index for pair in disputes for index in pair).most_common(1)
        raise DatasetChanged(f"{parts[odd]} read other values than the other servers for the same rows. {_SAME_SOURCE}")


def whole_description(parts: Sequence[Description], digests: Sequence[Mapping[str, bytes]]) -> Description:
    """With the fingerprints that one server of the whole would give, so that saved states fit both."""
    first = parts[0]
    varying = tuple(
        replace(specs[0], value_count=sum(spec.value_count for spec in specs))
        for specs in zip(*(part.schema.varying for part in parts), strict=True)
    )
    schema = Schema(sum(part.schema.rows for part in parts), first.schema.fields, varying)
    joined = {name: b"".join(each.get(name, b"") for each in digests) for name in schema.columns}
    for name, span in schema.spans.items():
        if len(joined[name]) != len(range(span.start, span.stop, PIECE_BYTES)) * DIGEST_BYTES:
            raise ProtocolError(f"The parts of {first.name!r} sent digests that do not cover {name!r}.")
    fingerprint, varying_fingerprint = fingerprints_of(schema, joined)
    bounds = {}
    for name in first.bounds:
        lows, highs = zip(*(part.bounds[name] for part in parts), strict=True)
        bounds[name] = min(lows), max(highs)
    names = [part.names or NamesInfo() for part in parts]
    names_hash = hashlib.sha256("".join(each.hash for each in names).encode()).hexdigest()
    return replace(
        first,
        schema=schema,
        fingerprint=fingerprint,
        varying_fingerprint=varying_fingerprint,
        placements=tuple(placement for part in parts for placement in part.placements),
        bounds=bounds,
        names=NamesInfo(names_hash, sum(each.size for each in names)) if names[0].size else NamesInfo(),
        part=None,
    )


def _why(foreign: ServedPart, model: ServedPart) -> str:
    if foreign.part.count != model.part.count:
        return "it is cut into another number of parts"
    if foreign.part.total_rows != model.part.total_rows:
        return "it has another number of rows"
    theirs, ours = (
        {name: (spec.dtype, spec.shape, spec.classes) for name, spec in each.description.schema.all_fields.items()}
        for each in (foreign, model)
    )
    if differing := [name for name in theirs | ours if theirs.get(name) != ours.get(name)]:
        return f"its field {differing[0]!r} is missing, extra, or of another type, shape or classes"
    return "it was read from other files or arrays, or with other options"
