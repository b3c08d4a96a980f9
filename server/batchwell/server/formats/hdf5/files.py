"""Opening an HDF5 file, and walking its groups and links."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from batchwell.protocol.errors import InputError
from batchwell.server.formats.interface import Unservable
from batchwell.server.formats.raw import RawArray, as_text

_MOST_NAMES = 100_000  # links can make a small file list names without end
_MOST_LEVELS = 64
_MOST_BYTES_SEARCHED = 1 << 30  # for unwritten chunks, which takes long in a larger file


@dataclass
class Listing:
    raws: list[RawArray] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    files: dict[Path, None] = field(default_factory=dict)  # that hold any of the values
    links: list[tuple[str, str]] = field(default_factory=list)  # as `Contents.links`
    warnings: list[str] = field(default_factory=list)


def open_file(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except BlockingIOError:
        raise InputError(f"{path}: another program has it open for writing. Close it there first.") from None


def attribute(node: h5py.HLObject, name: str) -> Any:
    """An attribute that holds one number or one text, or None."""
    value = node.attrs.get(name)
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else None
    return as_text(value) if isinstance(value, bytes) else value


def list_arrays(
    path: Path,
    raw_of: Callable[[str, h5py.Dataset], RawArray],
    enter: Callable[[str, h5py.Group], bool],
) -> Listing:
    """Visit every array under each of its names. Both functions may raise `Unservable`."""
    walk = _Walk(path, raw_of, enter, is_small=path.stat().st_size <= _MOST_BYTES_SEARCHED)
    with open_file(path) as file:
        root = file["/"]
        walk.visit(root, "", [root.id])
    return walk.found


@dataclass
class _Walk:
    path: Path
    raw_of: Callable[[str, h5py.Dataset], RawArray]
    enter: Callable[[str, h5py.Group], bool]
    is_small: bool
    found: Listing = field(default_factory=Listing)
    names_seen: int = 0

    def visit(self, group: h5py.Group, prefix: str, ancestors: list[Any]) -> None:
        self.names_seen += len(group)
        if self.names_seen > _MOST_NAMES or len(ancestors) > _MOST_LEVELS:
            raise InputError(
                f"{self.path}: it has over {_MOST_NAMES:,} names, or groups over {_MOST_LEVELS} deep. "
                "Save one array for each field, not one for each sample."
            )
        for key in group:
            name = prefix + as_text(key)
            try:
                if isinstance(key, str) and isinstance(link := group.get(key, getlink=True), h5py.ExternalLink):
                    self.found.links.append((name, link.filename))
                node = _follow(group, key)
                if isinstance(node, h5py.Dataset):
                    self._add(name, node)
                elif node.id in ancestors:
                    raise Unservable("it is a link back to a group that holds it.")
                elif isinstance(node, h5py.Group) and self.enter(name, node):
                    self.visit(node, name + "/", [*ancestors, node.id])
            except Unservable as reason:
                self.found.left_out[name] = str(reason)

    def _add(self, name: str, dataset: h5py.Dataset) -> None:
        raw = self.raw_of(name, dataset)
        self.found.links += [(name, file) for file in _linked_names(dataset)]
        self.found.files.update(dict.fromkeys(_files_of(dataset)))
        self.found.raws.append(raw)
        if part := _unwritten_part(dataset, self.is_small):
            self.found.warnings.append(
                f"{self.path}: {part} of {name!r} was never written, and holds only its fill value."
            )


def _follow(group: h5py.Group, key: str | bytes) -> Any:
    if isinstance(key, bytes):
        raise Unservable("its name is not UTF-8. Rename it.")
    try:
        return group[key]
    except (KeyError, OSError, RuntimeError):
        link = group.get(key, getlink=True)
        if isinstance(link, h5py.HardLink):
            raise
        file = f"{link.filename}:" if isinstance(link, h5py.ExternalLink) else ""
        raise Unservable(f"it is a dangling link, to {file}{link.path}.") from None


def _linked_names(dataset: h5py.Dataset) -> list[str]:
    names = [name for name, _, _ in dataset.external or ()]
    if dataset.is_virtual:
        plist = dataset.id.get_create_plist()
        names += map(plist.get_virtual_filename, range(plist.get_virtual_count()))
    return [name for name in dict.fromkeys(names) if name != "."]


def _files_of(dataset: h5py.Dataset) -> list[Path]:
    """The files that hold its values. HDF5 reads a missing source of a virtual array as fill, unasked."""
    own = Path(dataset.file.filename).absolute()
    files = [own]
    for name, _, _ in dataset.external or ():
        files.append(_beside(own, name))
    if dataset.is_virtual:
        plist = dataset.id.get_create_plist()
        for index in range(plist.get_virtual_count()):
            name, array = plist.get_virtual_filename(index), plist.get_virtual_dsetname(index)
            files.append(own if name == "." else _beside(own, name))
            with open_file(files[-1]) as source:
                if not isinstance(source.get(array), h5py.Dataset):
                    raise Unservable(f"its values lie in {array!r} of {name!r}, which is missing.")
    return files


def _beside(own: Path, name: str) -> Path:
    """Look where HDF5 does: at an absolute name, beside the file, and in the working folder."""
    for path in (own.parent / name, own.parent / os.path.basename(name), Path(name).absolute()):
        if path.is_file():
            return path
    raise Unservable(f"its values lie in {name!r}, which is missing.")


def _unwritten_part(dataset: h5py.Dataset, may_count_chunks: bool) -> str | None:
    if not dataset.shape or not dataset.size or dataset.is_virtual or dataset.external:
        return None
    if dataset.chunks and not may_count_chunks:
        return None
    status = dataset.id.get_space_status()
    if status == h5py.h5d.SPACE_STATUS_NOT_ALLOCATED:
        return "all"
    if dataset.chunks and status == h5py.h5d.SPACE_STATUS_PART_ALLOCATED:
        # Older libraries say that of every compressed array.
        expected = math.prod(-(-n // side) for n, side in zip(dataset.shape, dataset.chunks, strict=True))
        return "part" if dataset.id.get_num_chunks() < expected else None
    return None
