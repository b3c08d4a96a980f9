"""A served dataset as both ends describe it, and its checked passage to and from the proto."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from batchwell.protocol.dtypes import DTYPES
from batchwell.protocol.errors import ProtocolError, unknown_name
from batchwell.protocol.names import NamesInfo
from batchwell.protocol.parts import PartInfo
from batchwell.protocol.schema import AnySpec, FieldSpec, Kind, Schema, Spread, VaryingSpec
from batchwell.v1 import batchwell_pb2 as pb

_MOST_AXES = 63  # NumPy's limit, less one for the rows
_FOR_OLD_CLIENTS = "its samples vary in size, which this release cannot read. Install the server's release here."


class Location(enum.IntEnum):
    HOST = pb.LOCATION_HOST
    GPU = pb.LOCATION_GPU
    DISK = pb.LOCATION_DISK


@dataclass(frozen=True)
class Placement:
    """Where one copy of a dataset lies."""

    location: Location
    size: int  # bytes to map: the schema's, or more where the allocator pads
    label: str  # for people: "host memory", "cuda:0 (NVIDIA H100)", "disk (/var/cache/...)"
    gpu_uuid: bytes = b""  # ordinals differ between processes


@dataclass(frozen=True)
class Description:
    name: str
    schema: Schema
    fingerprint: str  # of the fixed fields' schema and content, whatever the format or device
    placements: tuple[Placement, ...]
    # By field, for integer, float64 and complex128 types: low <= 0 <= high around every finite value, cut to 64 bits.
    bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)  # the source's other arrays, and why not served
    names: NamesInfo | None = field(default_factory=NamesInfo)  # None from a server whose release has no names
    varying_fingerprint: str = ""  # of the varying fields, if there are any
    structure: str = ""  # of a map-style dataset's samples, as JSON. batchwell.proto describes it.
    part: PartInfo | None = None  # where these rows are one part of a dataset

    @property
    def full_fingerprint(self) -> str:
        """Equal only where all fields are. Without varying fields, it is `fingerprint`."""
        return full_fingerprint(self.fingerprint, self.varying_fingerprint)

    @property
    def ref(self) -> pb.DatasetRef:
        return pb.DatasetRef(name=self.name, fingerprint=self.fingerprint, varying_fingerprint=self.varying_fingerprint)

    def field_named(self, name: str) -> AnySpec:
        """Raises ValueError with why the source's array was left out, or with the fields that there are."""
        if name in self.schema.all_fields:
            return self.schema.all_fields[name]
        if name in self.left_out:
            raise ValueError(f"{name!r} is not served in dataset {self.name!r}: {self.left_out[name]}")
        raise ValueError(f"Dataset {self.name!r}: {unknown_name('field', name, self.schema.all_fields)}")

    def to_proto(self) -> pb.DatasetInfo:
        return pb.DatasetInfo(
            name=self.name,
            fingerprint=self.fingerprint,
            rows=self.schema.rows,
            fields=[_field_to_proto(spec, self.bounds.get(spec.name)) for spec in self.schema.fields],
            placements=[
                pb.Placement(
                    location=pb.Location.ValueType(each.location),
                    size=each.size,
                    label=each.label,
                    gpu_uuid=each.gpu_uuid,
                )
                for each in self.placements
            ],
            left_out={**self.left_out, **{spec.name: _FOR_OLD_CLIENTS for spec in self.schema.varying}},
            names=pb.NamesInfo(hash=self.names.hash, size=self.names.size) if self.names else None,
            varying_fields=[_varying_to_proto(spec, self.bounds.get(spec.name)) for spec in self.schema.varying],
            varying_fingerprint=self.varying_fingerprint,
            structure=self.structure,
            part=self.part.to_proto() if self.part else None,
        )

    @classmethod
    def from_proto(cls, info: pb.DatasetInfo) -> "Description":
        varying = tuple(map(_varying_from_proto, info.varying_fields))
        schema = Schema(info.rows, tuple(map(_field_from_proto, info.fields)), varying)
        taken = [spec.name for spec in schema.fields] + [spec.name for spec in varying]
        taken += [column.name for spec in varying for column in spec.columns]
        if len(set(taken)) != len(taken) or "" in taken:
            raise ProtocolError(f"The server describes {info.name!r} with an empty or repeated field name.")
        if not (schema.rows and taken and info.fingerprint) or bool(varying) != bool(info.varying_fingerprint):
            raise ProtocolError(f"The server describes {info.name!r} with no rows, no fields or no fingerprint.")
        # An axis of length 0 leaves no bytes, but an array's other axes must still multiply to a size.
        cells = max(math.prod(filter(None, spec.shape)) for spec in schema.all_fields.values())
        if max(schema.nbytes, schema.rows * cells) >= 2**58:
            raise ProtocolError(f"The server describes {info.name!r} as larger than any machine can hold.")
        placements = tuple(
            Placement(Location(each.location), each.size, each.label, each.gpu_uuid)
            for each in info.placements
            if each.location in set(map(int, Location))  # a newer server may know others, which the wire still reaches
        )
        for each in placements:
            if each.size < schema.nbytes:
                raise ProtocolError(
                    f"The server gives {info.name!r} a segment of {each.size:,} bytes, "
                    f"but its fields take {schema.nbytes:,}."
                )
        fields = [*info.fields, *(each.field for each in info.varying_fields)]
        bounds = {f.name: (f.bounds.low, f.bounds.high) for f in fields if f.HasField("bounds")}
        names = NamesInfo(info.names.hash, info.names.size) if info.HasField("names") else None
        left_out = {name: why for name, why in info.left_out.items() if name not in schema.all_fields}
        return cls(
            info.name,
            schema,
            info.fingerprint,
            placements,
            bounds,
            left_out,
            names,
            info.varying_fingerprint,
            info.structure,
            PartInfo.from_proto(info.part, info.rows) if info.HasField("part") else None,
        )


def full_fingerprint(fixed: str, varying: str) -> str:
    return fixed if varying in ("", fixed) else f"{fixed}+{varying}"


def _field_to_proto(spec: AnySpec, bounds: tuple[int, int] | None) -> pb.FieldInfo:
    return pb.FieldInfo(
        name=spec.name,
        dtype=spec.dtype.name,
        shape=[size or 0 for size in spec.shape],
        classes=spec.classes,
        is_image=spec.is_image,
        classes_are_metadata=spec.classes_are_metadata,
        bounds=bounds and pb.Bounds(low=bounds[0], high=bounds[1]),
    )


def _field_from_proto(info: pb.FieldInfo) -> FieldSpec:
    if info.dtype not in DTYPES:
        raise ProtocolError(
            f"Field {info.name!r} has the type {info.dtype!r}, which this release does not know. "
            "Install the server's release of batchwell here."
        )
    if len(info.shape) > _MOST_AXES:
        raise ProtocolError(f"The server describes field {info.name!r} with {len(info.shape):,} axes.")
    classes = tuple(info.classes) or None
    return FieldSpec(
        info.name, DTYPES[info.dtype], tuple(info.shape), classes, info.is_image, info.classes_are_metadata
    )


def _varying_to_proto(spec: VaryingSpec, bounds: tuple[int, int] | None) -> pb.VaryingFieldInfo:
    return pb.VaryingFieldInfo(
        field=_field_to_proto(spec, bounds),
        kind=pb.VaryingKind.ValueType(spec.kind),
        value_count=spec.value_count,
        sample_rate=spec.sample_rate or 0,
        image_mode=spec.image_mode,
        spreads=[pb.Spread(**spread._asdict()) for spread in spec.spreads],
    )


def _varying_from_proto(info: pb.VaryingFieldInfo) -> VaryingSpec:
    base = _field_from_proto(info.field)
    if info.kind not in set(map(int, Kind)):
        raise ProtocolError(
            f"Field {base.name!r} is of a kind that this release does not know. "
            "Install the server's release of batchwell here."
        )
    spec = VaryingSpec(
        base.name,
        base.dtype,
        tuple(size or None for size in base.shape),
        info.value_count,
        Kind(info.kind),
        base.classes,
        base.is_image,
        base.classes_are_metadata,
        info.sample_rate or None,
        info.image_mode,
        tuple(Spread(each.least, each.median, each.most) for each in info.spreads),
    )
    is_sound = {
        Kind.ARRAY: spec.value_count % spec.fixed_size == 0,
        Kind.TEXT: spec.shape == (None,) and spec.dtype.name == "uint8",
        Kind.ENCODED_IMAGE: spec.shape[-2:] == (None, None) and len(spec.varying_axes) == 2,
    }[spec.kind]
    if not (is_sound and spec.varying_axes and len(spec.spreads) in (0, len(spec.varying_axes))):
        raise ProtocolError(
            f"The server describes field {spec.name!r} as {spec.value_count:,} values of {spec.dtype.name} in samples "
            f"of shape {spec.shape}, which no varying field of kind {spec.kind.name} has."
        )
    return spec
