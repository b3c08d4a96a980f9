"""Arrow's file format, which is also Feather 2, and its stream format, which Hugging Face datasets save."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from batchwell.server.plan import BLOCK_BYTES
from batchwell.server.readers.columns import Part, Table, describe_table
from batchwell.server.readers.interface import Contents
from batchwell.server.readers.options import ReadOptions


def describe(path: Path, options: ReadOptions) -> Contents:
    schema, rows = pa.schema([]), 0
    for batch in _batches(path):  # mapped, so only their headers are read unless they are compressed
        schema, rows = batch.schema, rows + batch.num_rows

    def parts(columns: Sequence[str]) -> Iterator[Part]:
        start = 0
        for batch in _batches(path):
            yield start, _pieces(batch.select(columns))
            start += batch.num_rows

    return describe_table(Table(path, schema, rows, parts))


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(bytes(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            yield from pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))


def _pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    batch.validate(full=True)  # Arrow trusts the offsets in a file, and bad ones would crash it
    step = max(1, batch.num_rows * BLOCK_BYTES // max(batch.nbytes, 1))
    for start in range(0, batch.num_rows, step):
        yield batch.slice(start, step)
