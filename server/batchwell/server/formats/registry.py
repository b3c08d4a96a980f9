"""Telling a format from its bytes, and handing the file to that format's reader."""

import gzip
import importlib
import os
import re
import stat
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from batchwell.protocol.errors import InputError
from batchwell.server.formats import failed_downloads
from batchwell.server.formats.flat import GZIP
from batchwell.server.formats.interface import Contents
from batchwell.server.sources.options import ReadOptions

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_ZARR_NODES = ZARR_METADATA[:3]  # one of these makes a folder an array or a group
_HEAD_BYTES = 4096
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))
_HDF5 = b"\x89HDF\r\n\x1a\n"
_LLMC = (struct.pack("<I", 20240520), struct.pack("<I", 20240801))
_MEGATRON_INDEX = b"MMIDIDX\0\0"
_LFS_POINTER = b"version https://git-lfs"
_NOT_RAW_NAME = re.compile(
    r"(\.(csv|tsv|jsonl?|ndjson|ts|arrows?|feather|safetensors|mat|wav|flac|mp3|ogg)|-ubyte)$", re.I
)
_OLD_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


@dataclass(frozen=True)
class Probe:
    path: Path
    head: bytes  # the file's first bytes; none for a folder
    unzipped: bytes  # the same, or the first bytes inside if it is gzipped
    members: tuple[str, ...] = ()  # if it is a zip archive
    has_encoding: bool = False  # the user named one, so unknown bytes may be text


@dataclass(frozen=True)
class Format:
    title: str
    reader: str  # a module of this package, imported only when a file needs it
    recognises: Callable[[Probe], bool]
    has_signature: bool = True  # False for plain text
    may_be_chance: bool = False  # plain numbers can start as it does, so --raw overrules it


def is_zarr_folder(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in _ZARR_NODES)


def _is_zarr(probe: Probe) -> bool:
    return any(name in probe.members for name in _ZARR_NODES) if probe.head else is_zarr_folder(probe.path)


def _is_hdf5(probe: Probe) -> bool:
    if not probe.head:
        return False
    with probe.path.open("rb") as file:  # the signature may follow a user block of 512 bytes, 1,024, ...
        for offset in (0, *(512 << power for power in range(16))):
            file.seek(offset)
            if file.read(len(_HDF5)) == _HDF5:
                return not probe.members
    return False


def _is_matlab4(probe: Probe) -> bool:
    """It has no signature, only a header of five small integers and a name."""
    for byte_order, machine in (("<", 0), (">", 1000)):
        kind, _, _, imaginary, name_bytes = struct.unpack_from(f"{byte_order}5I", probe.head.ljust(20))
        name = probe.head[20 : 20 + name_bytes]
        if 0 <= kind - machine <= 52 and imaginary < 2 and name[:1].isalpha() and name.endswith(b"\0"):
            return True
    return False


def _is_torch(probe: Probe) -> bool:
    return any(name.endswith("/data.pkl") for name in probe.members) or (
        probe.head.startswith(b"\x80") and _OLD_TORCH in probe.head[:32]
    )


def _is_idx(probe: Probe) -> bool:
    head = probe.unzipped
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in b"\x08\x09\x0b\x0c\x0d\x0e" and head[3] > 0


def _is_tar(probe: Probe) -> bool:
    """One without members is all zeros."""
    is_empty = probe.path.name.endswith((".tar", ".tgz", ".tar.gz")) and set(probe.unzipped) == {0}
    return is_empty or probe.unzipped[257:263] in (b"ustar\0", b"ustar ")


def _is_arrow(probe: Probe) -> bool:
    """A stream has no signature, only a marker, a length and the offset of its schema."""
    head = probe.head
    return head.startswith(b"ARROW1\0\0") or (head.startswith(b"\xff" * 4) and head[9:12] == b"\0\0\0")


def _is_megatron(probe: Probe) -> bool:
    index = probe.path.with_suffix(".idx") if probe.path.suffix == ".bin" else None
    if index is None or not index.is_file():
        return False
    with index.open("rb") as file:
        return file.read(len(_MEGATRON_INDEX)) == _MEGATRON_INDEX


def _is_text(probe: Probe) -> bool:
    head = probe.unzipped
    controls = len(head) - len(head.translate(None, _CONTROLS))
    has_mark = head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
    return probe.has_encoding or has_mark or 20 * controls < len(head)


def _text_starts(probe: Probe, pattern: bytes) -> bool:
    """Without zeros and byte-order marks, ASCII looks the same in every encoding that is read."""
    return _is_text(probe) and bool(re.match(pattern, probe.unzipped.translate(None, b"\0\xef\xbb\xbf\xfe\xff")))


def _is_json(probe: Probe) -> bool:
    return _text_starts(probe, rb'\s*+(?:(?://|```).*+\s*+)*+(?:\{\s*["}]|\[\s*(?:[\[{"\d-]|\]\s*$))')


def _is_time_series(probe: Probe) -> bool:
    """By its tags, or by its name if comments fill the head. ARFF has other tags, and is read as CSV."""
    tags = rb"(?is)\s*(?:[#%@`].*[\r\n])?@(?:problemname|timestamps|univariate|classlabel|frequency)\s"
    return _text_starts(probe, tags) or (probe.path.suffix in (".ts", ".tsf") and _text_starts(probe, rb"[#%]"))


def _is_saved_dataset(probe: Probe) -> bool:
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return not probe.head and any(all((probe.path / name).is_file() for name in names) for names in marks)


# The first to recognise a file reads it, so formats without a signature come last.
FORMATS = (
    Format("Zarr", "zarr.reader", _is_zarr),
    Format("a Hugging Face folder", "tables.saved_dataset", _is_saved_dataset),
    Format("a folder of images, audio or arrays", "folders", lambda probe: not probe.head),
    Format("Megatron's .bin with its .idx", "tokens.megatron", _is_megatron, may_be_chance=True),
    Format("Parquet", "tables.parquet", lambda probe: probe.head.startswith(b"PAR1\x15")),
    Format("Arrow", "tables.arrow", _is_arrow, may_be_chance=True),
    Format("llm.c tokens", "tokens.llmc", lambda probe: probe.head.startswith(_LLMC)),
    Format("MATLAB v7.3", "matlab.v73", lambda probe: probe.head.startswith(b"MATLAB 7.3")),
    Format("MATLAB v5", "matlab.v5", lambda probe: probe.head[124:128] in (b"\0\x01IM", b"\x01\0MI")),
    Format(".npy", "npy", lambda probe: probe.unzipped.startswith(b"\x93NUMPY")),
    Format(".pt", "pt", _is_torch),
    Format(".npz", "npz", lambda probe: any(name.endswith(".npy") for name in probe.members)),
    Format("safetensors", "safetensors", lambda probe: probe.head[4:9] == b"\0\0\0\0{", may_be_chance=True),
    Format("TIFF", "images.tiff_file", lambda probe: probe.head.startswith((b"II*\0", b"II+\0", b"MM\0*", b"MM\0+"))),
    Format("HDF5 or netCDF-4", "hdf5.reader", _is_hdf5),
    Format("tar shards", "tar.reader", _is_tar),
    Format("MATLAB v4", "matlab.v4", _is_matlab4, may_be_chance=True),
    Format("IDX", "idx", _is_idx, may_be_chance=True),
    Format("JSON Lines or JSON", "tables.json_table", _is_json, has_signature=False),
    Format(".ts time series", "tables.time_series", _is_time_series, has_signature=False),
    Format("CSV or TSV", "tables.csv", _is_text, has_signature=False),
)
_HEADERLESS = Format("values with no header", "tokens.headerless", lambda probe: True)

# Files that people do try, by their first bytes, and what to do with each.
_REFUSALS = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "it is a pickle, and reading one can run any code. If you trust it, load it in Python and save the "
        "arrays with numpy.savez, or pass them to batchwell.server.serve()."
    ),
    (b"MATLAB 5.", b"MATLAB 7."): "it is a MATLAB file that ends within its header. Copy or save it again.",
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "it is netCDF-3. Convert it: nccopy -k nc4 old.nc new.nc",
    (_LFS_POINTER,): "it is a Git LFS pointer, not the data. Fetch that with: git lfs pull",
    (b"PK\x03\x04", b"PK\x05\x06"): "it is a zip archive with no arrays in it. Unpack it first.",
    (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!\x1a"): "it is compressed. Unpack it first.",
    (_MEGATRON_INDEX,): "it is Megatron's index. Give the .bin beside it, or a glob of such: 'data/*.bin'",
    (b"RIFF", b"RF64", b"NIST_1A", b"fLaC", b"OggS", b"ID3\x03", b"ID3\x04", b"\xff\xfb", b"\xff\xf3"): (
        "it is a single file of audio, or of other media. Give the folder that holds such files, or a glob of them "
        "with --sample-per-file."
    ),
    (b"\x89PNG", b"\xff\xd8\xff"): (
        "it is a single image. Give the folder that holds the images, or a glob of them with --sample-per-file."
    ),
}


def describe(path: Path, options: ReadOptions) -> Contents:
    """What a file or folder holds, whatever its format."""
    with wrap_read_errors(path):
        probe = replace(_probe(path), has_encoding=bool(options.encoding))
        format = next((format for format in FORMATS if format.recognises(probe)), None)
        if options.raw and _is_headerless(probe, format):
            format = _HEADERLESS
        # Some of the refused files are text, which would pass for a table.
        if (refusal := _refusal(probe)) and (format is None or not format.has_signature):
            raise InputError(f"{path}: {refusal}")
        if format is None:
            raise InputError(f"{path}: {_unknown(probe)}")
        reader = importlib.import_module(f"{__package__}.{format.reader}")
        contents: Contents = reader.describe(path, options)
        return contents


def files_under(path: Path) -> list[str]:
    """What a cache has to watch: the file itself, or all that is below a folder and not hidden.

    Folders count, since an empty one is a class, and so does Zarr's hidden metadata. Paths are text, since making them
    would slow every restart.
    """
    if not path.is_dir():
        return [str(path)]
    found, folders, seen = [], [str(path)], set()
    while folders:
        folder = folders.pop()
        if (real := os.path.realpath(folder)) not in seen:
            seen.add(real)
            with os.scandir(folder) as entries:
                shown = [entry for entry in entries if not entry.name.startswith(".") or entry.name in ZARR_METADATA]
            found += [entry.path for entry in shown]
            folders += sorted(entry.path for entry in shown if entry.is_dir())
    return sorted(found)


@contextmanager
def wrap_read_errors(path: Path | str) -> Iterator[None]:
    """Report whatever a format's library raises as a fault of this file."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or path}: there is no such file.") from error
    except PermissionError as error:
        raise InputError(f"{error.filename or path}: this user may not read it.") from error
    except MemoryError as error:
        raise InputError(f"{path}: reading it takes more memory than there is.") from error
    except ImportError as error:  # such as torch, in the slim image
        raise InputError(
            f"{path}: reading it needs a package that cannot be imported ({error}). Install it."
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(
            f"{path}: it cannot be read, and may be truncated or corrupt ({cause}). Copy or save it again."
        ) from error


def _probe(path: Path) -> Probe:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        return Probe(path, b"", b"")
    if not stat.S_ISREG(mode):
        raise InputError(f"{path}: it is a pipe or a device. Save the data to a file first.")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        raise InputError(f"{path}: the file is empty.")
    if head.startswith(GZIP):
        with gzip.open(path) as stream:
            return Probe(path, head, stream.read(_HEAD_BYTES))
    if head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            return Probe(path, head, head, tuple(archive.namelist()))
    return Probe(path, head, head)


def _is_headerless(probe: Probe, format: Format | None) -> bool:
    """Whether --raw applies to a file. It is given for all sources, and the others keep their formats."""
    if format and format.has_signature and not format.may_be_chance:
        return False
    is_no_data = probe.head.startswith((_LFS_POINTER, _MEGATRON_INDEX)) or failed_downloads.is_web_page(probe.head)
    return not (_NOT_RAW_NAME.search(probe.path.name) or is_no_data or probe.head != probe.unzipped or probe.members)


def _refusal(probe: Probe) -> str | None:
    if failed_downloads.is_web_page(probe.unzipped):
        return failed_downloads.WEB_PAGE
    known = next((why for starts, why in _REFUSALS.items() if probe.unzipped.startswith(starts)), None)
    return known or (failed_downloads.explain_text(probe.path, probe.head) if _is_text(probe) else None)


def _unknown(probe: Probe) -> str:
    advice = " If it is plain values with no header, as token files are, give their type: --raw uint16"
    if probe.head != probe.unzipped:
        advice = " If it is one of those inside, or is meant for --raw, gunzip it first."
    titles = ", ".join(format.title for format in FORMATS)
    return f"its bytes are of no known format. The formats are: {titles}.{advice}"
