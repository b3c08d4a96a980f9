"""Arrow's file format, which is also Feather 2, and its stream format, which Hugging Face datasets save."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from batchwell.server.formats.interface import Contents
from batchwell.server.formats.tables.arrow_files import describe_with_images
from batchwell.server.formats.tables.table import Part, Table
from batchwell.server.formats.tiles import BLOCK_BYTES
from batchwell.server.sources.options import ReadOptions

_SIGNATURE = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def describe(path: Path, options: ReadOptions) -> Contents:
    return describe_with_images(open_table(path), options)


def open_table(path: Path) -> Table:
    schema, readers = _open(path)  # mapped, so only headers are read unless they are compressed
    edges = [0, *itertools.accumulate(read().num_rows for read in readers)]

    def parts(columns: Sequence[str]) -> Iterator[Part]:
        # The file may have changed, which the table notices as rows that are missing.
        for start, read in zip(edges[:-1], _open(path)[1], strict=False):
            yield start, _pieces(read, columns)

    table = Table(path, schema, edges[-1], parts, edges=edges)
    with path.open("rb") as file:
        file.seek(-len(_END_OF_STREAM), os.SEEK_END)
        if not file.read().endswith((_END_OF_STREAM, _SIGNATURE)):
            table.warnings.append(f"{path.name} lacks the mark that ends a stream, so it may be cut short.")
    return table


def _open(path: Path) -> tuple[pa.Schema, Iterator[Callable[[], pa.RecordBatch]]]:
    """A function for each batch, so that one can be passed over. The mapping ends with the last of them."""
    file = pa.memory_map(bytes(path))
    is_stream = file.read(len(_SIGNATURE)) != _SIGNATURE
    file.seek(0)
    if is_stream:
        stream = pa.ipc.open_stream(file)
        return stream.schema, (partial(batch.slice, 0) for batch in stream)
    reader, lock = pa.ipc.open_file(file), threading.Lock()

    def read(index: int) -> pa.RecordBatch:
        with lock:
            return reader.get_batch(index)

    return reader.schema, (partial(read, index) for index in range(reader.num_record_batches))


def _pieces(read: Callable[[], pa.RecordBatch], columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    batch = read().select(columns)
    batch.validate(full=True)  # Arrow trusts the offsets in a file, and bad ones would crash it
    rows = max(1, batch.num_rows * BLOCK_BYTES // max(batch.nbytes, 1))
    for start in range(0, batch.num_rows, rows):
        yield batch.slice(start, rows)
