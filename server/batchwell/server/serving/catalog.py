"""The datasets that a server holds."""

from collections.abc import Callable, Sequence

import grpc

from batchwell.protocol.calls import LOADING
from batchwell.protocol.description import Location
from batchwell.protocol.errors import unknown_name
from batchwell.protocol.schema import FieldSpec
from batchwell.protocol.segments import Segment
from batchwell.protocol.segments.mapping import map_segment
from batchwell.server.serving.cache_file import CacheFileSegment
from batchwell.server.serving.refusal import Refusal, invalid
from batchwell.server.settings import PartNumber
from batchwell.server.stored import Stored
from batchwell.v1 import batchwell_pb2 as pb


class Served:
    """A dataset, mapped read-only as a trainer would map it."""

    def __init__(self, stored: Stored) -> None:
        self.description = stored.description
        self.info = self.description.to_proto()
        self.descriptors = stored.descriptors
        self.names = stored.names
        self.part_digests = stored.part_digests
        self.is_removed = False
        placement = self.description.placements[0]
        open_segment = CacheFileSegment if placement.location is Location.DISK else map_segment
        self.segment: Segment = open_segment(stored.descriptors[0], self.description.schema, placement)

    @property
    def is_whole(self) -> bool:
        """False once its cache file has been cut short."""
        return not isinstance(self.segment, CacheFileSegment) or self.segment.is_whole

    def columns(self, names: Sequence[str]) -> list[FieldSpec]:
        if len(set(names)) != len(names):
            raise invalid("A field is named twice.")
        return list(map(self.column, names))

    def column(self, name: str) -> FieldSpec:
        """A field of fixed shape, or one column of a varying field."""
        try:
            spec = self.description.schema.columns.get(name) or self.description.field_named(name)
        except ValueError as error:
            raise invalid(str(error)) from None
        if not isinstance(spec, FieldSpec):
            raise invalid(
                f"The samples of {name!r} vary in size. Read {spec.offsets.name!r}, "
                f"and then spans of {spec.values.name!r} with ReadSpans."
            )
        return spec


class Catalog:
    """A user's own server finds datasets `by_content`, since its names are only labels that several may share."""

    def __init__(self, *, by_content: bool = False, part: PartNumber | None = None) -> None:
        self.part = part  # which whoever adds a dataset cuts out of it
        self.loading = True
        self.is_by_content = by_content
        self.served: list[Served] = []  # oldest first, with the removed ones that are still held

    @property
    def listed(self) -> list[Served]:
        return [each for each in self.served if not each.is_removed]

    @property
    def datasets(self) -> dict[str, Served]:
        """The newest of each name."""
        return {each.description.name: each for each in self.listed}

    def require_loaded(self) -> None:
        if self.loading:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, f"{LOADING} its datasets")

    def find(self, wanted: pb.DatasetRef, is_preferred: Callable[[Served], bool] = lambda _: True) -> Served:
        """The dataset that a request names, or the only one. Raises Refusal if it cannot be served now.

        `is_preferred` chooses between copies of the same content.
        """
        self.require_loaded()
        found = self._with_content(wanted, is_preferred) or self._named(wanted)
        if isinstance(found.segment, CacheFileSegment):
            found.segment.check_size()  # also for row numbers alone, with which a trainer would read its own mapping
        return found

    def _with_content(self, wanted: pb.DatasetRef, is_preferred: Callable[[Served], bool]) -> Served | None:
        if not self.is_by_content:
            return None
        content = wanted.fingerprint, wanted.varying_fingerprint
        return max(
            (each for each in self.served if (each.info.fingerprint, each.info.varying_fingerprint) == content),
            key=lambda each: (is_preferred(each), not each.is_removed, each.info.name == wanted.name),
            default=None,
        )

    def _named(self, wanted: pb.DatasetRef) -> Served:
        datasets = self.datasets
        name = next(iter(datasets)) if not wanted.name and len(datasets) == 1 else wanted.name
        found = datasets.get(name)
        if found is None:
            code = grpc.StatusCode.FAILED_PRECONDITION if wanted.fingerprint else grpc.StatusCode.NOT_FOUND
            raise Refusal(code, unknown_name("dataset", name, datasets))
        if wanted.fingerprint not in ("", found.description.fingerprint):
            raise Refusal(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"{name!r} has the fingerprint {found.description.fingerprint}, not {wanted.fingerprint[:80]}.",
            )
        if wanted.varying_fingerprint not in ("", found.description.varying_fingerprint):
            raise Refusal(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"The varying fields of {name!r} have the fingerprint {found.description.varying_fingerprint!r}, "
                f"not {wanted.varying_fingerprint[:80]!r}.",
            )
        return found
