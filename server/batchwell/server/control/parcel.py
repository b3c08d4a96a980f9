"""A loaded dataset as it crosses the control socket. Whoever has one can give the dataset to a new server."""

import base64
import hashlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchwell.protocol.description import Description
from batchwell.protocol.names import Names
from batchwell.server.control.messages import Body, Descriptor
from batchwell.server.stored import Stored
from batchwell.v1 import batchwell_pb2 as pb


class Label(NamedTuple):
    """The part of a parcel that travels as JSON."""

    id: str  # equal for copies with the same key, description and place
    key: str  # what it was made from, by which `load` finds it
    read_at: int  # nanoseconds since 1970, which also tells two reads with one id apart
    visible_gpus: str | None  # the reader's CUDA_VISIBLE_DEVICES, to which the placements' labels refer
    info: str  # its DatasetInfo, in base 64
    warnings: list[str]
    part_digests: dict[str, str]  # in hexadecimal


@dataclass(frozen=True)
class Parcel:
    label: Label
    # These two can be large, so each is a file in memory that is read only by whoever needs it.
    names: Descriptor
    provenance: Descriptor
    segments: Sequence[Descriptor]

    @classmethod
    def of(cls, stored: Stored, key: str = "") -> "Parcel":
        """The descriptors of `stored` stay the caller's."""
        info = stored.description.to_proto().SerializeToString(deterministic=True)
        label = Label(
            hashlib.sha256(key.encode() + info).hexdigest(),
            key,
            time.time_ns(),
            os.environ.get("CUDA_VISIBLE_DEVICES"),
            base64.b64encode(info).decode(),
            list(stored.warnings),
            {column: digests.hex() for column, digests in stored.part_digests.items()},
        )
        names, provenance = map(Descriptor.holding, (stored.names.data, json.dumps(stored.provenance).encode()))
        return cls(label, names, provenance, [Descriptor(os.dup(each)) for each in stored.descriptors])

    @classmethod
    def received(cls, label: Body, descriptors: Sequence[Descriptor]) -> "Parcel":
        names, provenance, *segments = descriptors
        return cls(Label(**label), names, provenance, segments)

    @property
    def descriptors(self) -> list[Descriptor]:
        return [self.names, self.provenance, *self.segments]

    def info(self) -> pb.DatasetInfo:
        return pb.DatasetInfo.FromString(base64.b64decode(self.label.info))

    def read_provenance(self) -> Any:
        return json.loads(self.provenance.read())

    def unpack(self) -> Stored:
        """With descriptors of its own."""
        description, names = Description.from_proto(self.info()), Names(self.names.read())
        if len(description.placements) != len(self.segments):
            raise ValueError(f"{len(self.segments)} descriptors came for {len(description.placements)} placements")
        digests = {column: bytes.fromhex(text) for column, text in self.label.part_digests.items()}
        descriptors = tuple(os.dup(each.number) for each in self.segments)
        return Stored(description, descriptors, names=names, part_digests=digests)
