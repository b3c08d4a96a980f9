"""Putting one dataset's parts together as a plan."""

from collections import Counter
from collections.abc import Iterable, Sequence

from batchwell.protocol.errors import InputError
from batchwell.protocol.schema import Schema
from batchwell.server.inputs.columns import Remarks, Shard
from batchwell.server.inputs.fields import make_fields
from batchwell.server.inputs.loading import Load
from batchwell.server.inputs.parts import Part, Table, nothing_to_serve, tabulate
from batchwell.server.inputs.settings import FieldSettings
from batchwell.server.plan import Plan, Sink
from batchwell.server.readers.raw import as_text

_MOST_REMARKS_FROM_FILES = 20
_MOST_LEFT_OUT = 1000  # the reasons travel to every trainer, in one message
_MOST_BYTES = 1 << 62  # sizes travel as int64


def make_plan(name: str, parts: Sequence[Part], settings: FieldSettings) -> Plan:
    tables = _tables_of_one_length(name, parts, settings)
    remarks = Remarks()
    for table in tables:
        remarks.left_out |= table.remarks.left_out
        remarks.notes += table.remarks.notes
        remarks.warnings += table.remarks.warnings
    columns = [column for table in tables for column in table.columns]
    for repeated, count in Counter(column.name for column in columns).items():
        if count > 1:
            raise InputError(f"Two sources give {name!r} a field {repeated!r}. Rename one: {name}/OTHER=PATH")

    fields = make_fields(columns, settings, remarks)
    if not fields:
        raise InputError(nothing_to_serve(parts[0].label, remarks.left_out))
    schema = Schema(tables[0].rows, tuple(field.spec for field in fields))
    if schema.nbytes > _MOST_BYTES:
        raise InputError(f"{parts[0].label}: its header claims more bytes than any machine can hold.")

    shards = [shard for part in parts for shard in part.shards]
    _pass_on_remarks(shards, remarks)

    def load(sink: Sink) -> None:
        _extend(remarks.notes, Load(fields, sink).run())
        _pass_on_remarks(shards, remarks)

    left_out = [(array, why) for array, why in remarks.left_out.items() if array not in schema.by_name]
    if len(left_out) > _MOST_LEFT_OUT:
        remarks.notes.append(f"{len(left_out):,} arrays are left out. The first {_MOST_LEFT_OUT:,} are listed.")
    files = [shard.path for shard in shards if shard.path and not shard.path.is_dir()]
    files += [path for shard in shards for path in shard.contents.files]
    return Plan(
        name,
        schema,
        load,
        {as_text(array): as_text(why) for array, why in left_out[:_MOST_LEFT_OUT]},
        remarks.notes,
        remarks.warnings,
        tuple(dict.fromkeys(files)),
    )


def _tables_of_one_length(name: str, parts: Sequence[Part], settings: FieldSettings) -> list[Table]:
    tables = [tabulate(part, settings) for part in parts]
    if len(parts) == 1:
        return tables
    # Labels in one file can settle which way a MATLAB matrix in another lies.
    for rows in sorted({table.rows for table in tables}, reverse=True):
        settled = [tabulate(part, settings, rows) for part in parts]
        if all(table.rows == rows for table in settled):
            return settled
    counts = " but ".join(
        f"{part.label} has {rows:,} rows"
        for rows, part in {table.rows: part for table, part in zip(tables, parts, strict=True)}.items()
    )
    raise InputError(f"The fields of {name!r} differ in length: {counts}. Serve them as separate datasets.")


def _pass_on_remarks(shards: Sequence[Shard], remarks: Remarks) -> None:
    for own, said in (
        (remarks.notes, (note for shard in shards for note in shard.contents.notes)),
        (remarks.warnings, (warning for shard in shards for warning in shard.contents.warnings)),
    ):
        _extend(own, list(dict.fromkeys(said))[:_MOST_REMARKS_FROM_FILES])


def _extend(lines: list[str], more: Iterable[str]) -> None:
    lines += [line for line in more if line not in lines]
