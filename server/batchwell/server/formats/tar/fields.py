"""The parts of an archive's samples as arrays. Each function takes a part for each row."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from batchwell.protocol.dtypes import DTYPES
from batchwell.protocol.errors import InputError
from batchwell.protocol.segments.spans import offsets_of
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.images.files import ImageFiles
from batchwell.server.formats.interface import Array, Contents, Unservable, Varying
from batchwell.server.formats.tar import archive
from batchwell.server.formats.tar.parsers import kind_of
from batchwell.server.formats.tar.samples import Part
from batchwell.server.formats.tiles import tiles
from batchwell.server.formats.varying import put_values, shared_shape, sizes_of
from batchwell.server.parallel import in_parallel

_RECORDS_A_BATCH = 1024


def image_files(path: Path, parts: Sequence[Part]) -> ImageFiles:
    members = [part.member for part in parts]
    return ImageFiles(
        len(members), lambda row: f"{path}: {members[row].name!r}", partial(archive.contents, path, members)
    )


def describe_records(path: Path, columns: Mapping[str, Sequence[Part]]) -> Contents:
    """Class numbers, texts and JSON are served as a JSON Lines file would be, with a key for each extension."""
    from batchwell.server.formats.tables import json_table  # which loads pyarrow
    from batchwell.server.formats.tables.json_records import Batch

    rows = len(next(iter(columns.values())))

    def batches() -> Iterator[Batch]:
        for start in range(0, rows, _RECORDS_A_BATCH):
            values = {
                name: [part.parsed for part in parts[start : start + _RECORDS_A_BATCH]]
                for name, parts in columns.items()
            }
            values |= {name: list(map(json.loads, texts)) for name, texts in values.items() if kind_of(name) == "json"}
            records = [dict(zip(values, record, strict=True)) for record in zip(*values.values(), strict=True)]
            yield Batch(list(range(start + 1, start + 1 + len(records))), records)

    return json_table.describe_records(path, batches, [], may_be_a_table=False)


def describe_audio(path: Path, name: str, parts: Sequence[Part]) -> Contents:
    from batchwell.server.formats.audio.field import AudioField  # which loads libsndfile

    members = [part.member for part in parts]
    try:
        field = AudioField(name, [part.parsed for part in parts], lambda row: repr(members[row].name), f"{path}: ")
    except Unservable as reason:
        raise InputError(f"{path}: {reason}") from None

    def read(outputs: Mapping[str, OutputBuffer]) -> None:
        files = archive.contents(path, members, field.row_filter(outputs[name]))
        in_parallel(lambda item: field.store(outputs[name], item[0], [item[1]]), files)

    return Contents([field.array], read, warnings=field.warnings)


def describe_arrays(path: Path, name: str, parts: Sequence[Part]) -> Contents:
    """Of .npy members."""
    members, headers = [part.member for part in parts], [part.parsed for part in parts]
    shapes = [header.shape for header in headers]
    model = next((row for row, shape in enumerate(shapes) if 0 not in shape), 0)  # an empty array is of any type
    type_name = headers[model].dtype.name
    if type_name not in DTYPES:
        return Contents([], lambda _: None, {name: f"no tensor can hold its type, {headers[model].dtype}."})
    for member, header in zip(members, headers, strict=True):
        if header.nbytes and (header.dtype.name, len(header.shape)) != (type_name, len(shapes[model])):
            raise InputError(
                f"{path}: {member.name!r} is {header.dtype.name} of shape {header.shape}, but {members[model].name!r} "
                f"is {type_name} of shape {shapes[model]}. Save them with one type and one number of axes."
            )
    if len(set(shapes)) == 1 and 0 not in shapes[0]:
        array = Array(name, (len(parts), *shapes[0]), DTYPES[type_name], is_list=bool(shapes[0]))
    elif shared := shared_shape(shapes):
        varying = Varying(shared, lambda: sizes_of(shapes, shared))
        array = Array(name, (len(parts),), DTYPES[type_name], varying=varying, is_list=True)
    else:
        return Contents([], lambda _: None, {name: "some of its arrays are single values, and others are empty."})
    offsets = offsets_of(list(map(math.prod, shapes)))

    def read(outputs: Mapping[str, OutputBuffer]) -> None:
        wants = outputs[name].row_filter(offsets if array.varying else None)
        for row, content in archive.contents(path, members, wants):
            if not (header := headers[row]).nbytes:
                continue
            values = np.ndarray(
                header.shape, header.dtype, content, header.offset, order="F" if header.is_fortran else "C"
            )
            if array.varying:
                put_values(outputs[name], int(offsets[row]), values.ravel())
                continue
            for _, *within in tiles((1, *values.shape), values.itemsize):
                outputs[name].put((slice(row, row + 1), *within), values[None][:, *within])

    return Contents([array], read)
