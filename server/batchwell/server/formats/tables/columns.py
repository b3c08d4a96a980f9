"""What every table format shares: Arrow columns as arrays."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchwell.protocol.dtypes import DTYPES
from batchwell.protocol.errors import InputError
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.interface import MISSING_CLASS, Array, Contents
from batchwell.server.formats.tables.class_labels import audio_rates, label_readers
from batchwell.server.formats.tables.column_types import NO_VALUES, UNKNOWN, Column, Ragged, flatten, leaves
from batchwell.server.formats.tables.lists import Lists, measure_lists
from batchwell.server.formats.tables.table import Table
from batchwell.server.formats.tables.text_classes import TextClasses
from batchwell.server.formats.tables.texts import Texts
from batchwell.server.formats.tiles import tiles
from batchwell.server.formats.varying import put_values

_MOST_SCANNED_VALUES = 1 << 24  # with more, lists are fixed if their first rows and their total agree
_PANDAS_INDEX = "it is the index that pandas saved, and not data. To serve it, save after reset_index()."


def describe_table(table: Table) -> Contents:
    left_out = dict(table.left_out) | dict.fromkeys(_pandas_index(table.schema), _PANDAS_INDEX)
    columns = list(leaves(table.schema, left_out))
    if table.rows:
        _scan_shapes(table, columns)
    lists = measure_lists(table, [column for column in columns if column.varies], left_out)
    columns = [column for column in columns if column.name not in left_out]
    classes = TextClasses(table, columns)
    labels = label_readers(table, columns)
    texts = Texts(table)
    arrays = [
        Array(
            column.name,
            (table.rows,) if column.varies else (table.rows, *(max(length, 0) for length in column.shape)),
            DTYPES[column.stored],
            classes=functools.partial(classes.of, column.name) if column.is_text else None,
            marks_missing=DTYPES[column.stored].is_floating,
            unit=column.unit,
            # One shard's integers are another's floats, if that one has a gap or a fraction.
            type_is_guessed=not column.is_text,
            label_names=labels.get(column.name),
            is_free_text=column.is_text and table.strings_are_text and not column.varies,
            why_not_numbers=table.why_not_numbers.get(column.name, ""),
            has_leading_zeros=column.name in table.zero_padded,
            is_list=bool(column.shape),
            varying=lists[column.name].varying if column.varies else None,
            text=texts.array(column.name),
        )
        for column in columns
    ]

    def read(outputs: Mapping[str, OutputBuffer]) -> None:
        _read(table, [column for column in columns if column.name in outputs], classes, lists, outputs)
        texts.read(outputs)

    blank = dict.fromkeys(_blank_columns(table, columns, lists, left_out) if table.rows else (), table.rows)
    contents = Contents(
        arrays, read, left_out, table.notes, table.warnings, cell_text=_text_readers(table), blank=blank
    )
    for name, rate in audio_rates(table.schema).items():
        from batchwell.server.formats.tables.audio_columns import with_audio  # which loads libsndfile

        contents = with_audio(contents, table, name, rate)
    return contents


def _blank_columns(
    table: Table, columns: Sequence[Column], lists: Mapping[str, Lists], left_out: Mapping[str, str]
) -> Iterator[str]:
    yield from (name for name, why in left_out.items() if why == NO_VALUES)
    for column in columns:
        is_null = not (column.shape or column.is_text) and table.counts.get(column.name) == (table.rows, table.rows)
        if is_null or (column.varies and not lists[column.name].offsets[-1]):
            yield column.name


def _text_readers(table: Table) -> dict[str, Callable[[], pa.Array]]:
    table = table.as_written or table

    def read_text(column: Column) -> pa.Array:
        pieces = [flatten(column, batch, start).cast(pa.large_string()) for start, batch in table.batches([column])]
        return pa.chunked_array(pieces, pa.large_string()).combine_chunks()

    columns = (column for column in leaves(table.schema, {}) if not column.shape and not column.unit)
    return {column.name: functools.partial(read_text, column) for column in columns}


def _pandas_index(schema: pa.Schema) -> list[str]:
    try:
        named = json.loads(schema.metadata[b"pandas"])["index_columns"]
    except (KeyError, TypeError, ValueError):
        named = []
    return [name for name in schema.names if name in named or name.startswith("__index_level_")]


def _scan_shapes(table: Table, columns: Sequence[Column]) -> None:
    """Find what a schema does not say: the lengths of lists, or that they vary, and whether integers have gaps."""
    open_ended = {column.name for column in columns if UNKNOWN in column.shape}
    for column in columns:
        column.varies |= column.name in table.varying

    def is_known(column: Column) -> bool:
        if column.varies or UNKNOWN in column.shape:
            return column.varies
        values, nulls = table.counts.get(column.path[0], (None, 0)) if len(column.path) == 1 else (None, 0)
        if values == table.rows * math.prod(column.shape):  # loading checks each row's length
            column.has_nulls |= nulls > 0
            return column.name not in open_ended or values > _MOST_SCANNED_VALUES
        return not column.shape and (column.is_text or "float" in column.native or column.has_nulls)

    pending = [column for column in columns if not is_known(column)]
    for start, batch in table.batches(pending) if pending else ():
        for column in pending:
            try:
                column.has_nulls |= flatten(column, batch, start).null_count > 0
            except Ragged:
                column.varies = True
        pending = [column for column in pending if not is_known(column)]
        if not pending:
            break
    for column in columns:
        column.varies |= 0 in column.shape


def _read(
    table: Table,
    columns: Sequence[Column],
    classes: TextClasses,
    lists: Mapping[str, Lists],
    outputs: Mapping[str, OutputBuffer],
) -> None:
    names = {each.name: pa.array(classes.of(each.name), pa.large_string()) for each in columns if each.is_text}
    wants = {
        each.name: outputs[each.name].row_filter(lists[each.name].offsets if each.varies else None) for each in columns
    }

    def store(start: int, batch: pa.RecordBatch) -> None:
        for column in columns:
            if not wants[column.name](start, start + batch.num_rows):
                continue
            try:
                values = flatten(column, batch, start)
            except Ragged as ragged:
                raise InputError(
                    f"{table.path}: {column.name!r} was taken to be of one length, from its first rows and its total, "
                    f"but {ragged}. Save the table again with that row first."
                ) from None
            if column.is_text:
                values = pc.index_in(values.fill_null(MISSING_CLASS), names[column.name])
            block, output = _to_numpy(table, column, values), outputs[column.name]
            if column.varies:
                first, last = lists[column.name].offsets[[start, start + batch.num_rows]].tolist()
                if len(block) != last - first:
                    raise table.inconsistent()
                put_values(output, first, block)
                continue
            block = block.reshape(batch.num_rows, *column.shape)
            for rows, *rest in tiles(block.shape, block.itemsize):
                output.put((slice(start + rows.start, start + rows.stop), *rest), block[rows, *rest])

    table.for_each_wanted_batch([(column.path[0], wants[column.name]) for column in columns], store)


def _to_numpy(table: Table, column: Column, values: pa.Array) -> NDArray[Any]:
    if values.null_count and "float" not in column.stored:
        raise table.inconsistent()
    if column.stored != column.native and column.native in ("int64", "uint64"):
        low, high = (each.as_py() or 0 for each in pc.min_max(values).values())
        warning = f"{column.name!r} is float64 to hold its missing values, which rounds integers past 2^53."
        if max(-low, high) > 2**53 and warning not in table.warnings:
            table.warnings.append(warning)
    return np.asarray(values.cast(column.stored, safe=False).to_numpy(zero_copy_only=False))
