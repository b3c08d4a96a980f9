"""The members of a tar file, gzipped or not. They are only ever read into memory, so their names are never paths."""

import gzip
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Self, cast

from batchwell.protocol.errors import InputError
from batchwell.server.formats.buffers import RowFilter
from batchwell.server.formats.flat import is_gzipped

MOST_MEMBER_BYTES = 2 << 30
_CHUNK_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    offset: int  # of its content, in the archive as it is once unzipped
    size: int
    problem: str  # why it may not be read, or ""


class _StrictInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """tarfile would take a header that is missing or damaged for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # a block of zeros, which is the real end
                raise
            raise tarfile.ReadError from None


def open_archive(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if is_gzipped(path) else path.open("rb")


def members(path: Path, stream: IO[bytes]) -> Iterator[Member]:
    """All but folders. Between two, the caller may `read` the one that it was given."""
    last = "its start"
    try:
        archive = tarfile.TarFile(fileobj=stream, tarinfo=_StrictInfo, encoding="utf-8")
        while info := archive.next():
            last = repr(info.name)
            if not info.isdir():
                yield Member(info.name, info.offset_data, info.size, _problem(info))
        _check_end(path, stream, last)
    except (tarfile.ReadError, EOFError):
        raise _ends_early(path, last) from None


def read(stream: IO[bytes], member: Member) -> bytes:
    stream.seek(member.offset)
    if len(content := stream.read(member.size)) < member.size:
        raise EOFError(f"it ends within {member.name!r}")
    return content


def contents(path: Path, listed: Sequence[Member], wants: RowFilter) -> Iterator[tuple[int, bytes]]:
    """Each wanted member's index and content, in the archive's order, since gzip cannot go back."""
    with open_archive(path) as stream:
        for index in sorted(range(len(listed)), key=lambda index: listed[index].offset):
            if wants(index, index + 1):
                yield index, read(stream, listed[index])


def _problem(info: tarfile.TarInfo) -> str:
    if info.issym() or info.islnk():
        return "it is a link, which is never followed. tar stores the file itself with -h --hard-dereference"
    if not info.isreg() or info.issparse():
        return "it is not an ordinary file"
    if ".." in info.name.split("/"):  # a trainer may well make a path of a sample's name
        return "its name leads out of the archive"
    if not 0 <= info.size <= MOST_MEMBER_BYTES:
        return f"it claims {info.size:,} bytes, over the limit of {MOST_MEMBER_BYTES >> 30} GiB"
    return ""


def _check_end(path: Path, stream: IO[bytes], last: str) -> None:
    """After the first block of zeros come only more. Reading them all also makes gzip compare its checksum."""
    zeros = 0
    while chunk := stream.read(_CHUNK_BYTES):
        if chunk.strip(b"\0"):
            raise InputError(
                f"{path}: more follows the archive's end, after {last}. It is corrupt, or several were joined. "
                "Copy it again, or serve the parts by a glob."
            )
        zeros += len(chunk)
    if zeros < tarfile.BLOCKSIZE:
        raise _ends_early(path, last)


def _ends_early(path: Path, last: str) -> InputError:
    return InputError(f"{path}: the archive is cut short or corrupt, at or after {last}. Copy or download it again.")
