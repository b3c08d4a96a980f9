"""Reading one HDF5 array on every core.

h5py holds one lock for all its calls, so `FAST_PATHS` avoid it where the array's layout allows. Every path reads
whole chunks, so none is decompressed twice. docs/performance.md has what each gains.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.errors import InputError
from batchwell.server.formats import flat
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.hdf5 import chunks
from batchwell.server.formats.hdf5.files import open_file
from batchwell.server.formats.interface import Unservable
from batchwell.server.formats.process_pool import ProcessPool, Worker, WorkerDied
from batchwell.server.formats.raw import RawArray
from batchwell.server.formats.ref_counted import RefCounted
from batchwell.server.formats.tiles import TILE_BYTES, Region, shape_of, tiles, whole
from batchwell.server.parallel import CORES, in_parallel

_LEAST_CHUNK_BYTES = 16 << 10  # below this, one iteration of a Python loop costs more than the chunk
_MOST_CHUNK_BYTES = 64 << 20  # larger ones are decoded one at a time, to spare memory
_GUESSED_TEXT_BYTES = 1024  # a string of variable length may be a label or a document
_COMPRESSED_TILE_BYTES = 4 << 20  # small, so that the cores finish together
_BLOSC = 32001
_LEAST_BLOSC_BYTES = 1 << 30  # Blosc is so fast that starting a worker slows a smaller load
_MOST_WORKERS = min(CORES - 1, 7)  # each takes about 50 MB

# All the arrays and shards that are being read share these.
_POOL = RefCounted(partial(ProcessPool, Path(__file__).with_name("decoder.py"), _MOST_CHUNK_BYTES), ProcessPool.close)
_DECODING_HERE = threading.Lock()


def raw_array(path: Path, name: str, dataset: h5py.Dataset) -> RawArray:
    if dataset.shape is None:
        raise Unservable("it is empty.")
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        raise Unservable(f"h5py cannot read its type ({error}).") from None
    # An array of fixed-size arrays is read as one array with more axes.
    return RawArray(name, dataset.shape + dtype.shape, dtype.base, partial(_read, path, name))


@dataclass(frozen=True)
class _OpenArray:
    path: Path
    name: str
    dataset: h5py.Dataset
    filters: list[int]

    @property
    def chunk_bytes(self) -> int:
        """0 if it has no chunks."""
        return int(math.prod(self.dataset.chunks or [0]) * self.dataset.dtype.itemsize)

    def regions(self, output: OutputBuffer, overhang: float = 1) -> Iterator[Region]:
        return output.wanted(self._tiles(output, overhang))

    def _tiles(self, output: OutputBuffer, overhang: float) -> Iterator[Region]:
        shape, dtype = self.dataset.shape, self.dataset.dtype
        if isinstance(h5py.check_vlen_dtype(dtype), np.dtype):
            # Its chunks hold only references to the lists, which together are no larger than the file.
            return tiles(shape, dtype.itemsize + self.dataset.file.id.get_filesize() // max(self.dataset.size, 1))
        item_bytes = dtype.itemsize + (_GUESSED_TEXT_BYTES if dtype.hasobject else 0)
        order = [axis for axis in output.order if axis < len(shape)]
        limit = min(TILE_BYTES, _COMPRESSED_TILE_BYTES) if self.filters else None
        return tiles(shape, math.ceil(item_bytes * overhang), order, chunk=self.dataset.chunks, limit=limit)


def _read(path: Path, name: str, output: OutputBuffer) -> None:
    with open_file(path) as file:
        dataset = file[name]
        array = _OpenArray(path, name, dataset, _filters(dataset, f"{path}: {name!r}"))
        if not _can_be_read_as_bytes(dataset):
            inner = whole(dataset.dtype.shape)
            values = partial(np.asarray, dtype=dataset.dtype.base)  # h5py gives a single string as it is
            in_parallel(lambda region: output.put(region + inner, values(dataset[region])), array.regions(output))
        elif array.chunk_bytes > _MOST_CHUNK_BYTES:
            for region in array.regions(output):
                with output.contiguous_block(region, dataset.dtype) as block:
                    dataset.read_direct(block, region)
        elif not any(try_reading(array, output) for try_reading in FAST_PATHS):
            output.fill(lambda region, block: dataset.read_direct(block, region), array.regions(output), dataset.dtype)


def read_contiguous(array: _OpenArray, output: OutputBuffer) -> bool:
    """Values that lie in one stretch of their file are read straight from there."""
    dataset = array.dataset
    is_written = dataset.chunks is None and dataset.id.get_storage_size() == dataset.nbytes
    if not is_written or dataset.external or (offset := dataset.id.get_offset()) is None:
        return False
    flat.read_file(Path(dataset.file.filename), offset, dataset.shape, dataset.dtype, output)
    return True


def read_row_chunks(array: _OpenArray, output: OutputBuffer) -> bool:
    """So are uncompressed chunks of whole rows."""
    dataset = array.dataset
    if array.filters or not dataset.chunks or (offsets := _row_chunk_offsets(dataset)) is None:
        return False
    flat.read_slabs(Path(dataset.file.filename), offsets, dataset.chunks[0], dataset.shape, dataset.dtype, output)
    return True


def decode_on_threads(array: _OpenArray, output: OutputBuffer) -> bool:
    """gzip and zstd chunks are fetched by h5py, and decoded outside its lock."""
    dataset = array.dataset
    if array.chunk_bytes < _LEAST_CHUNK_BYTES or not chunks.can_decode(dataset, array.filters):
        return False
    # Chunks are held whole, and those of an array that can grow may be far longer than it is.
    overhang = math.prod(dataset.chunks) / math.prod(map(min, dataset.chunks, dataset.shape))
    in_parallel(chunks.ChunkReader(dataset, array.filters, output).read, array.regions(output, overhang))
    return True


def decode_in_processes(array: _OpenArray, output: OutputBuffer) -> bool:
    """Other chunks are read by h5py: here on one thread, and in a worker for each other thread."""
    dataset, dtype = array.dataset, array.dataset.dtype  # even asking for the type waits for h5py's lock
    if not dataset.chunks or (_BLOSC in array.filters and dataset.nbytes < _LEAST_BLOSC_BYTES):
        return False

    def read(region: Region) -> None:
        is_decoding_here = _DECODING_HERE.acquire(blocking=False)
        try:
            with nullcontext() if is_decoding_here else pool.ready_worker(_MOST_WORKERS) as worker:
                if worker and (values := _read_in(worker, array, region, dtype)) is not None:
                    output.put(region, values)
                    return
            with output.contiguous_block(region, dtype) as block:
                dataset.read_direct(block, region)
        finally:
            if is_decoding_here:
                _DECODING_HERE.release()

    with _POOL.use() as pool:
        in_parallel(read, array.regions(output))
    return True


# Each reads the array and returns True, or reads nothing and returns False.
FAST_PATHS = (read_contiguous, read_row_chunks, decode_on_threads, decode_in_processes)


def _read_in(worker: Worker, array: _OpenArray, region: Region, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """The values, valid until the worker's next call. None if it failed."""
    with suppress(WorkerDied):
        if worker.call([str(array.path), array.name, [[part.start, part.stop] for part in region]]):
            return np.ndarray(shape_of(region), dtype, worker.buffer)
    return None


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


def _can_be_read_as_bytes(dataset: h5py.Dataset) -> bool:
    """Not if h5py converts them, as for 12-bit integers, or if this process may have writes pending."""
    dtype = dataset.dtype
    if dtype.hasobject or dtype.shape or dataset.file.mode != "r":
        return False
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True))


def _row_chunk_offsets(dataset: h5py.Dataset) -> NDArray[np.int64] | None:
    """Where each chunk starts, if all hold whole rows and all were written."""
    rows, *sample = dataset.chunks
    # Some HDF5 releases misreport chunks behind a user block, or where a later axis can grow.
    if tuple(sample) != dataset.maxshape[1:] or dataset.maxshape[1:] != dataset.shape[1:]:
        return None
    if dataset.file.userblock_size or not hasattr(dataset.id, "chunk_iter"):
        return None
    offsets = np.zeros(-(-len(dataset) // rows), np.int64)

    def note(chunk: Any) -> None:
        offsets[chunk.chunk_offset[0] // rows] = chunk.byte_offset

    dataset.id.chunk_iter(note)
    return offsets if offsets.all() else None
