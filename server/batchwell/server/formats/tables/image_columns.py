"""Columns of image files: Hugging Face's, which are structs of `bytes` and `path`, and plain binary ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.protocol.dtypes import DTYPES
from batchwell.protocol.images.decoding import SIGNATURE_BYTES, is_image
from batchwell.protocol.segments.spans import offsets_of
from batchwell.server.formats.buffers import RowFilter, every_row
from batchwell.server.formats.images.files import ImageFiles
from batchwell.server.formats.images.jobs import find_undecodable
from batchwell.server.formats.images.messages import skipped
from batchwell.server.formats.interface import Array, Contents
from batchwell.server.formats.tables.column_types import holds_files
from batchwell.server.formats.tables.table import Part, Table

_ROWS_SAMPLED = 16


def with_images(contents: Contents, table: Table) -> Contents:
    if not table.rows:  # such a shard is skipped, if it has every array
        empty = [Array(each.name, (0,), DTYPES["uint8"]) for each in table.schema if holds_files(each.type)]
        return replace(contents, arrays=[*empty, *contents.arrays])
    images = _image_columns(table)
    taken = {each for name in images for each in (name, f"{name}/bytes")}
    left_out = {name: why for name, why in contents.left_out.items() if name not in taken}
    return replace(contents, images=images, left_out=left_out)


def without_bad_images(table: Table) -> Table:
    """For --skip-bad."""
    causes = {
        row: cause for files in _image_columns(table).values() for row, cause in find_undecodable(files)[1].items()
    }
    if not causes:
        return table
    table.warnings.append(
        skipped(str(table.path), {f"row {row:,}": why for row, why in causes.items()}, table.rows, "image")
    )
    is_kept = np.ones(table.rows, bool)
    is_kept[list(causes)] = False

    def filtered(start: int, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield batch.filter(is_kept[start : start + batch.num_rows])
            start += batch.num_rows

    def parts(names: Sequence[str]) -> Iterator[Part]:
        for start, batches in table.parts(names):
            yield int(is_kept[:start].sum()), filtered(start, batches)

    edges = offsets_of(is_kept)[list(table.edges)].tolist()
    return replace(table, rows=table.rows - len(causes), parts=parts, counts={}, edges=edges)


def _image_columns(table: Table) -> dict[str, ImageFiles]:
    """Those of whose first rows any is an image."""
    names = [each.name for each in table.schema if holds_files(each.type) and table.schema.names.count(each.name) == 1]
    return {
        name: ImageFiles(table.rows, partial(_label, table, name), partial(_contents, table, name), is_column=True)
        for name in names
        if any(is_image(content[:SIGNATURE_BYTES]) for _, content in islice(_contents(table, name), _ROWS_SAMPLED))
    }


def _label(table: Table, name: str, row: int) -> str:
    return f"{table.path}: {name!r} in row {row:,}"


def _contents(table: Table, name: str, wants: RowFilter = every_row) -> Iterator[tuple[int, bytes]]:
    """A row without bytes counts as an empty file. The path that it may have instead is never opened."""
    for start, batch in table.wanted_batches(name, wants):
        column = batch.column(name)
        for row, cell in enumerate(
            pc.struct_field(column, "bytes") if pa.types.is_struct(column.type) else column, start
        ):
            if wants(row, row + 1):
                yield row, cell.as_py() or b""
