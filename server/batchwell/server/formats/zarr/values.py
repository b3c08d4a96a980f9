"""Reading one Zarr array on every core.

zarr passes every chunk through one event loop. So chunks that are files, with a common compressor and no other codec,
are decoded here. zarr reads the rest, and any chunk that is missing or that cannot be decoded here.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.tiles import BLOCK_BYTES, Region, copy, grid, shape_of, tiles, whole
from batchwell.server.parallel import in_parallel

_TILE_BYTES = 4 << 20  # small, so that the cores finish together
_MOST_CHUNKS_A_TILE = 256  # zarr starts a task for each at once
_COMPRESSORS = ("blosc", "gzip", "zstd")

DecodeChunk = Callable[[bytes], NDArray[Any]]


def read(array: Any, output: OutputBuffer) -> None:
    item_bytes = max(array.dtype.itemsize, 1)
    limit = min(_TILE_BYTES, _MOST_CHUNKS_A_TILE * math.prod(array.chunks) * item_bytes)
    # Reading part of a shard takes a request for each chunk in it.
    has_small_shards = array.shards and math.prod(array.shards) * item_bytes <= BLOCK_BYTES
    unit = array.shards if has_small_shards else array.chunks
    regions = output.wanted(tiles(array.shape, item_bytes, output.order, chunk=unit, limit=limit))
    if decode := chunk_decoder(array):
        in_parallel(partial(_read_chunk_files, array, decode, output), regions)
    else:
        in_parallel(lambda region: output.put(region, array[region]), regions)


def chunk_decoder(array: Any) -> DecodeChunk | None:
    """From the bytes of a chunk's file to its values. None if that is zarr's job."""
    import numcodecs
    from zarr.storage import LocalStore

    if not isinstance(array.store, LocalStore) or array.dtype.kind not in "iuf" or not array.shape:
        return None
    metadata = array.metadata.to_dict()
    if metadata["zarr_format"] == 2:
        dtype, order = np.dtype(metadata["dtype"]), metadata["order"]
        compressor = None if metadata["filters"] else (metadata["compressor"] or {}).get("id")
    elif len(codecs := metadata["codecs"]) == 2 and codecs[0]["name"] == "bytes":
        is_big_endian = codecs[0].get("configuration", {}).get("endian") == "big"
        dtype, order = array.dtype.newbyteorder(">" if is_big_endian else "<"), "C"
        compressor = codecs[1]["name"]
    else:
        return None
    if compressor not in _COMPRESSORS:
        return None
    codec, shape = numcodecs.get_codec({"id": compressor}), array.chunks  # their settings matter only for writing
    return lambda stored: np.frombuffer(codec.decode(stored), dtype).reshape(shape, order=order)


def _read_chunk_files(array: Any, decode: DecodeChunk, output: OutputBuffer, region: Region) -> None:
    folder, chunk = Path(array.store.root, array.path), array.chunks
    with output.block(region) as block:
        for cell, place in zip(grid(region, chunk), grid(whole(shape_of(region)), chunk), strict=True):
            index = tuple(part.start // side for part, side in zip(cell, chunk, strict=True))
            try:
                values = decode((folder / array.metadata.encode_chunk_key(index)).read_bytes())[whole(shape_of(cell))]
            except Exception:  # not stored, so zarr gives the fill value; or damaged, so zarr says how
                values = array[cell]
            copy(block[place], values)
