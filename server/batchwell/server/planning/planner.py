"""Putting one dataset's parts together as a plan."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from batchwell.protocol.errors import InputError
from batchwell.protocol.names import Names
from batchwell.protocol.schema import Schema
from batchwell.server.formats.raw import as_text
from batchwell.server.planning.columns import Column, Diagnostics
from batchwell.server.planning.fields import make_fields
from batchwell.server.planning.joining import join
from batchwell.server.planning.parts import Part, nothing_to_serve
from batchwell.server.planning.plan import Plan, reader_diagnostics
from batchwell.server.planning.settings import FieldSettings
from batchwell.server.sources.options import ReadOptions

_MOST_LEFT_OUT = 1000  # the reasons travel to every trainer, in one message
_MOST_BYTES = 1 << 62  # sizes travel as int64


def make_plan(name: str, parts: Sequence[Part], settings: FieldSettings, options: ReadOptions) -> Plan:
    joined = join(name, parts, settings, options)
    parts, tables, diagnostics = joined.parts, joined.tables, joined.diagnostics
    for table in tables:
        diagnostics.left_out |= table.diagnostics.left_out
        diagnostics.notes += table.diagnostics.notes
        diagnostics.warnings += table.diagnostics.warnings
    columns = _without_varying_namesakes([column for table in tables for column in table.columns], diagnostics)
    for repeated, count in Counter(column.name for column in columns).items():
        if count > 1:
            raise InputError(f"Two sources give {name!r} a field {repeated!r}. Rename one: {name}/OTHER=PATH")

    fields = make_fields(columns, settings, diagnostics)
    if not fields:
        raise InputError(nothing_to_serve(parts[0].label, diagnostics.left_out))
    varying = tuple(field.extents.spec(field.spec) for field in fields if field.extents)
    schema = Schema(tables[0].rows, tuple(field.spec for field in fields if not field.extents), varying)
    if schema.nbytes > _MOST_BYTES:
        raise InputError(f"{parts[0].label}: its header claims more bytes than any machine can hold.")

    shards = tuple(shard for part in parts for shard in part.shards)
    from_readers = reader_diagnostics(shards)
    diagnostics.notes += [note for note in from_readers.notes if note not in diagnostics.notes]
    diagnostics.warnings += [warning for warning in from_readers.warnings if warning not in diagnostics.warnings]

    left_out = [(array, why) for array, why in diagnostics.left_out.items() if array not in schema.all_fields]
    if len(left_out) > _MOST_LEFT_OUT:
        diagnostics.notes.append(f"{len(left_out):,} arrays are left out. The first {_MOST_LEFT_OUT:,} are listed.")
    files: list[Path | str] = [shard.path for shard in shards if shard.path and not shard.path.is_dir()]
    files += [path for shard in shards for path in shard.contents.files]
    return Plan(
        name,
        schema,
        tuple(fields),
        shards,
        {as_text(array): as_text(why) for array, why in left_out[:_MOST_LEFT_OUT]},
        diagnostics.notes,
        diagnostics.warnings,
        tuple(dict.fromkeys(files)),
        Names.of(joined.names),
        # It no longer describes a dataset that has other sources too, or whose fields are grouped or stacked.
        shards[0].contents.structure if len(shards) == 1 and not parts[0].field and not options.stack else "",
        options,
    )


def _without_varying_namesakes(columns: list[Column], diagnostics: Diagnostics) -> list[Column]:
    """A varying array that nobody asked for does not stop the rest from being served."""
    uses = Counter(column.name for column in columns)
    kept = []
    for column in columns:
        is_optional = column.array.varying and not (column.is_required or column.pieces[0].shard.contents.names)
        if is_optional and uses[column.name] > 1:
            diagnostics.warnings.append(
                f"{column.pieces[0]} is left out, since another source has a field of that name. "
                "To serve both, name a source: DATASET/OTHER=PATH"
            )
        else:
            kept.append(column)
    return kept
