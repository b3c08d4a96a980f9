"""A dataset that is spread over several servers, each with one of its consecutive parts."""

from collections.abc import Mapping
from dataclasses import dataclass

from batchwell.protocol.errors import ProtocolError
from batchwell.v1 import batchwell_pb2 as pb


def rows_of_part(index: int, count: int, total_rows: int) -> range:
    return range(index * total_rows // count, (index + 1) * total_rows // count)


@dataclass(frozen=True)
class PartInfo:
    """Which part a served dataset is, and of what. batchwell.proto describes the hashes."""

    index: int
    count: int
    total_rows: int
    source_hash: str
    overlaps: Mapping[int, str]

    def __str__(self) -> str:
        return f"part {self.index}/{self.count}"

    @property
    def rows(self) -> range:
        """In the whole dataset."""
        return rows_of_part(self.index, self.count, self.total_rows)

    def to_proto(self) -> pb.PartInfo:
        return pb.PartInfo(**vars(self))

    @classmethod
    def from_proto(cls, info: pb.PartInfo, rows: int) -> "PartInfo":
        part = cls(info.index, info.count, info.total_rows, info.source_hash, dict(info.overlaps))
        if not (part.index < part.count <= part.total_rows < 2**58 and len(part.rows) == rows):
            raise ProtocolError(f"The server describes {rows:,} rows as {part} of {part.total_rows:,}.")
        if max(part.overlaps, default=0) >= part.count:
            raise ProtocolError(f"The server of {part} describes an overlap with part {max(part.overlaps)}.")
        return part
