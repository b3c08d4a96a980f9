"""NumPy's .npz archives, compressed or not."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from batchwell.protocol.errors import InputError
from batchwell.server.readers import flat, npy
from batchwell.server.readers.interface import Contents
from batchwell.server.readers.options import ReadOptions
from batchwell.server.readers.raw import contents_of


def describe(path: Path, options: ReadOptions) -> Contents:
    raws, left_out, warnings = [], {}, []
    size = path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        # Of two members with one name, the later counts, as it does for NumPy.
        members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
        if {"format.npy", "shape.npy", "data.npy"} <= members.keys() and len(members) <= 6:
            raise InputError(
                f"{path}: it is a SciPy sparse matrix. Save it as a dense array: "
                "numpy.save(file, scipy.sparse.load_npz(path).toarray())"
            )
        for filename, member in members.items():
            name = filename.removesuffix(".npy")
            if name == filename or filename.startswith("__MACOSX/"):
                left_out[name] = "it is not a .npy array."
                continue
            with archive.open(member) as stream:
                header = npy.read_header(stream)
            if header.dtype.hasobject:
                left_out[name] = npy.PICKLED
                warnings.append(f"{path}: {name!r} is left out, since it holds pickled objects.")
                continue
            held = min(member.file_size, min(member.compress_size, size) * flat.MOST_DEFLATE_EXPANSION)
            flat.check_size(f"{path}: {name!r}", header.nbytes, held - header.offset)
            raws.append(header.raw(name, partial(flat.read_stream, partial(_open_member, path, member))))
    return contents_of(raws, left_out, warnings=warnings)


@contextmanager
def _open_member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        yield stream
