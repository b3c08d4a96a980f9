"""Hugging Face's audio columns, which are structs of a file's `bytes` and its `path`."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from batchwell.server.formats.audio.decoding import BadAudio, Header, read_header
from batchwell.server.formats.audio.field import AudioField
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.interface import Contents, Unservable
from batchwell.server.formats.tables.table import Table
from batchwell.server.parallel import in_parallel

_FILES_A_JOB = 16


def with_audio(contents: Contents, table: Table, name: str, stated_rate: int | None) -> Contents:
    """Add the column `name`, decoded. A fault leaves it out, since the other columns may be all that is used."""
    left_out = {each: why for each, why in contents.left_out.items() if each != f"{name}/bytes"}
    try:
        field = AudioField(name, _headers(table, name), lambda row: f"row {row:,}", f"{table.path}: {name!r} in ")
    except Unservable as reason:
        table.warnings.append(f"{name!r} is not served: {reason}")
        return replace(contents, left_out=left_out | {name: str(reason)})
    table.warnings.extend(field.warnings)
    if stated_rate not in (None, field.sample_rate):
        table.warnings.append(
            f"{name!r} is served at its files' {field.sample_rate:,} Hz. Hugging Face would resample it to "
            f"{stated_rate} Hz."
        )

    def read(outputs: Mapping[str, OutputBuffer]) -> None:
        def store(start: int, batch: pa.RecordBatch) -> None:
            files = _files(batch, name)
            in_parallel(
                lambda at: field.store(outputs[name], start + at, files[at : at + _FILES_A_JOB].to_pylist()),
                range(0, len(files), _FILES_A_JOB),
            )

        if others := {each: output for each, output in outputs.items() if each != name}:
            contents.read(others)
        if name in outputs:
            table.for_each_wanted_batch([(name, field.row_filter(outputs[name]))], store)

    return replace(contents, arrays=[*contents.arrays, field.array], read=read, left_out=left_out)


def _headers(table: Table, name: str) -> list[Header | None]:
    headers: list[Header | None] = [None] * table.rows

    def read_headers(start: int, batch: pa.RecordBatch) -> None:
        for row, cell in enumerate(batch.column(name), start):
            if not cell.is_valid:
                continue
            if (content := cell["bytes"].as_py()) is None:
                raise Unservable(f"row {row:,} holds a file's path, not its bytes. Serve the folder of those files.")
            try:
                headers[row] = read_header(content)
            except BadAudio as error:
                raise Unservable(f"row {row:,}: {error} Remove that row.") from None

    table.for_each_batch([name], read_headers)
    return headers


def _files(batch: pa.RecordBatch, name: str) -> pa.Array:
    return pc.struct_field(batch.column(name), "bytes")
