"""Where storage meets serving: a loaded dataset, as descriptors that any process can map."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwell.protocol.description import Description
from batchwell.protocol.names import Names


@dataclass(frozen=True)
class Stored:
    description: Description
    descriptors: tuple[int, ...]  # one for each placement, owned by this object
    notes: tuple[str, ...] = ()  # for the start-up table: how it was read, why it lies where it does, its cache
    warnings: tuple[str, ...] = ()
    names: Names = field(default_factory=Names)
    provenance: dict[str, Any] | None = None  # a Provenance as JSON, if its sources were tracked
    part_digests: Mapping[str, bytes] = field(default_factory=dict)  # of a part, as GetPartDigests gives them

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
