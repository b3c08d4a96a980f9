"""A folder that Hugging Face's `save_to_disk` wrote: Arrow streams, which its `state.json` lists in order."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from batchwell.protocol.errors import InputError
from batchwell.server.formats.interface import Contents
from batchwell.server.formats.tables import arrow
from batchwell.server.formats.tables.arrow_files import describe_with_images
from batchwell.server.formats.tables.table import Part, Table
from batchwell.server.sources.options import ReadOptions


def describe(path: Path, options: ReadOptions) -> Contents:
    if not (path / "state.json").is_file():
        splits = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
        sources = shlex.join(str(path / split) for split in splits)
        raise InputError(f"{path}: it holds a dataset for each split. Name their folders: {sources}")
    state = json.loads((path / "state.json").read_bytes())
    files = [path / Path(entry["filename"]).name for entry in state["_data_files"]]
    if not files:
        raise InputError(f"{path}: the dataset is empty.")
    tables = [arrow.open_table(file) for file in files]
    for table in tables:
        if table.schema != tables[0].schema:
            raise InputError(f"{table.path}: its columns differ from those of {files[0].name}. Save the dataset again.")

    def parts(names: Sequence[str]) -> Iterator[Part]:
        offset = 0
        for table in tables:
            yield from ((offset + start, batches) for start, batches in table.parts(names))
            offset += table.rows

    warnings = [warning for table in tables for warning in table.warnings]
    edges = [0]
    for table in tables:
        edges += [edges[-1] + edge for edge in table.edges[1:]]
    whole = Table(path, tables[0].schema, edges[-1], parts, warnings=warnings, edges=edges)
    return replace(describe_with_images(whole, options), files=tuple(files))
