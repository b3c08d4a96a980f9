"""Parquet. Planning reads the footer, the text columns, and the first rows of lists."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchwell.server.formats.interface import Contents
from batchwell.server.formats.tables.arrow_files import describe_with_images
from batchwell.server.formats.tables.parquet_int96 import with_sound_int96
from batchwell.server.formats.tables.table import Part, Table
from batchwell.server.formats.tiles import BLOCK_BYTES
from batchwell.server.sources.options import ReadOptions

_BUFFER_BYTES = 256 << 10  # for each column. Without one, a row group is held in memory whole.
_MOST_BATCH_ROWS = 1 << 18


def describe(path: Path, options: ReadOptions) -> Contents:
    with path.open("rb") as file:
        parquet = pq.ParquetFile(file)
        schema, metadata = parquet.schema_arrow, parquet.metadata
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]

    def batches(index: int, columns: Sequence[str], int96_unit: str) -> Iterator[pa.RecordBatch]:
        group = groups[index]
        values = sum(group.column(leaf).num_values for leaf in range(group.num_columns))
        row_bytes = max(group.total_byte_size, 8 * values) // group.num_rows + 1
        # A batch costs a call for each column, so a wide table gets more bytes at a time.
        batch_bytes = BLOCK_BYTES * min(1 + len(columns) // 128, 4)
        with pa.OSFile(bytes(path)) as file:
            reader = pq.ParquetFile(
                file,
                metadata=metadata,
                coerce_int96_timestamp_unit=int96_unit,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            rows = min(max(batch_bytes // row_bytes, 1), _MOST_BATCH_ROWS)
            yield from reader.iter_batches(rows, [index], columns, use_threads=len(groups) == 1)

    def parts(columns: Sequence[str], int96_unit: str = "ns") -> Iterator[Part]:
        start = 0
        for index, group in enumerate(groups):
            if group.num_rows:
                yield start, batches(index, columns, int96_unit)
            start += group.num_rows

    edges = [0, *itertools.accumulate(group.num_rows for group in groups)]
    table = Table(path, schema, edges[-1], parts, dict(_counts(schema, groups)), edges=edges)
    if int96_columns := list(_int96_columns(schema, metadata)):
        table = with_sound_int96(table, int96_columns, parts, metadata.created_by or "")
    return describe_with_images(table, options)


def _int96_columns(schema: pa.Schema, metadata: pq.FileMetaData) -> Iterator[str]:
    leaf = 0
    for column in schema:
        leaves = range(leaf, leaf := leaf + _leaf_count(column.type))
        if any(metadata.schema.column(index).physical_type == "INT96" for index in leaves):
            yield column.name


def _counts(schema: pa.Schema, groups: Sequence[pq.RowGroupMetaData]) -> Iterator[tuple[str, tuple[int, int]]]:
    leaf = 0
    for column in schema:
        if (count := _leaf_count(column.type)) == 1:
            chunks = [group.column(leaf) for group in groups if group.num_rows]
            statistics = [chunk.statistics for chunk in chunks]
            if all(each is not None and each.has_null_count for each in statistics):
                nulls = sum(each.null_count for each in statistics)
                # A missing list counts as one value, so only reading tells it from a missing item.
                if not (nulls and pa.types.is_nested(column.type)):
                    yield column.name, (sum(chunk.num_values for chunk in chunks), nulls)
        leaf += count


def _leaf_count(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields)) or 1
