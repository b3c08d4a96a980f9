"""Reading one HDF5 array on every core. h5py holds one lock for all its calls, so the work avoids it.

- An array in one stretch of its file is read straight from there.
- Chunks that are plain, shuffled or gzipped are fetched by h5py, and decoded on threads.
- Everything else is read by h5py, and other filters also in helper processes.

Every way reads whole chunks, so none is decompressed twice.
"""

import math
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.errors import InputError
from batchwell.server.readers import flat, hdf5_helpers
from batchwell.server.readers.hdf5_files import open_file
from batchwell.server.readers.interface import Target, Unservable
from batchwell.server.readers.parallel import in_parallel
from batchwell.server.readers.raw import Raw
from batchwell.server.readers.tiles import Region, grid, shape_of, tiles

_SHUFFLE, _GZIP = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
_LEAST_CHUNK_BYTES = 16 << 10  # below this, a turn of a Python loop costs more than the chunk
_COMPRESSED_TILE_BYTES = 4 << 20  # small, so that the cores finish together


def stored(path: Path, name: str, dataset: h5py.Dataset) -> Raw:
    if dataset.shape is None:
        raise Unservable("it is empty.")
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        raise Unservable(f"h5py cannot read its type ({error}).") from None
    # An array of fixed-size arrays is read as one array with more axes.
    return Raw(name, dataset.shape + dtype.shape, dtype.base, partial(_read, path, name))


def _read(path: Path, name: str, target: Target) -> None:
    with open_file(path) as file:
        dataset = file[name]
        dtype, shape = dataset.dtype, dataset.shape
        filters = _filters(dataset, f"{path}: {name!r}")
        is_plain = not (dtype.hasobject or dtype.shape) and _needs_no_conversion(dataset)
        if is_plain and (offset := _offset(dataset)) is not None:
            flat.read_file(Path(dataset.file.filename), offset, shape, dtype, target)
            return

        chunk = dataset.chunks
        order = [axis for axis in target.order if axis < len(shape)]
        limit = {"limit": _COMPRESSED_TILE_BYTES} if filters else {}
        regions = tiles(shape, dtype.itemsize, order, chunk=chunk, **limit)
        is_large = chunk and math.prod(chunk) * dtype.itemsize >= _LEAST_CHUNK_BYTES
        if is_plain and is_large and filters in ([], [_GZIP], [_SHUFFLE], [_SHUFFLE, _GZIP]):
            in_parallel(partial(_read_chunks, dataset, filters, target), regions)
        elif is_plain and chunk:
            with hdf5_helpers.shared() as helpers:
                in_parallel(partial(_read_with_helpers, helpers, dataset, path, name, target), regions)
        else:
            in_parallel(partial(_read_by_h5py, dataset, target), regions)


def _filters(dataset: h5py.Dataset, label: str) -> list[int]:
    plist = dataset.id.get_create_plist()
    filters = [plist.get_filter(index) for index in range(plist.get_nfilters())]
    if dataset.is_virtual or not all(h5py.h5z.filter_avail(code) for code, *_ in filters):
        import hdf5plugin  # noqa: F401  (importing it registers its filters)
    for code, _, _, title in filters:
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{label} needs HDF5 filter {code} ({title.decode(errors='replace') or 'unnamed'}), which is "
                "not installed. Point HDF5_PLUGIN_PATH at it, or save the file with gzip."
            )
    return [code for code, *_ in filters]


def _needs_no_conversion(dataset: h5py.Dataset) -> bool:
    """Whether the stored bytes are those of the NumPy type, as those of a 12-bit integer are not."""
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True))


def _offset(dataset: h5py.Dataset) -> int | None:
    """Where its values start, if they lie in one stretch of its own file."""
    is_written = dataset.chunks is None and dataset.id.get_storage_size() == dataset.nbytes
    return dataset.id.get_offset() if is_written and not dataset.external else None


def _read_by_h5py(dataset: h5py.Dataset, target: Target, region: Region) -> None:
    inner = tuple(slice(0, length) for length in dataset.dtype.shape)
    target.put(region + inner, dataset[region])


def _read_with_helpers(
    helpers: hdf5_helpers.Helpers, dataset: h5py.Dataset, path: Path, name: str, target: Target, region: Region
) -> None:
    with helpers.turn() as helper:
        if helper and (values := helper.read(path, name, region, dataset.dtype)) is not None:
            target.put(region, values)
        else:
            with flat.filling(target, region, dataset.dtype) as block:
                dataset.read_direct(block, region)


def _read_chunks(dataset: h5py.Dataset, filters: list[int], target: Target, region: Region) -> None:
    chunk, dtype = dataset.chunks, dataset.dtype
    size = math.prod(chunk) * dtype.itemsize
    with flat.filling(target, region, dtype) as block:
        for cell, place in _cells(region, chunk):
            try:
                skipped, data = dataset.id.read_direct_chunk(tuple(part.start for part in cell))
            except (OSError, RuntimeError):  # never written; or damaged, which h5py will now say
                block[place] = dataset[cell]
                continue
            applied = [code for index, code in enumerate(filters) if not skipped >> index & 1]
            if _GZIP in applied:
                data = _inflate(data, size)
            values = np.frombuffer(data, np.uint8)
            if _SHUFFLE in applied:
                values = _unshuffle(values, dtype.itemsize)
            block[place] = values.view(dtype).reshape(chunk)[tuple(map(slice, shape_of(cell)))]


def _cells(region: Region, chunk: tuple[int, ...]) -> Iterator[tuple[Region, Region]]:
    """Each chunk's part of the array, and of a block that holds the region."""
    return zip(grid(region, chunk), grid(tuple(slice(0, n) for n in shape_of(region)), chunk), strict=True)


def _inflate(data: bytes, size: int) -> bytes:
    inflater = zlib.decompressobj()
    values = inflater.decompress(data, size + 1)
    if len(values) != size or not inflater.eof:
        raise ValueError("a chunk does not expand to its size")
    return values


def _unshuffle(planes: NDArray[Any], itemsize: int) -> NDArray[Any]:
    values = np.empty_like(planes)
    for byte, plane in enumerate(planes.reshape(itemsize, -1)):
        values[byte::itemsize] = plane
    return values
