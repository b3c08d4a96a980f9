"""How a dataset is shown to people: the start-up table of `serve`, and the same for `inspect`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from batchwell.cli.advice import advice_on, families
from batchwell.protocol.description import Description
from batchwell.protocol.errors import format_bytes
from batchwell.protocol.parts import rows_of_part
from batchwell.protocol.schema import AnySpec, Kind, Schema, VaryingSpec
from batchwell.server.settings import PartNumber
from batchwell.server.terminal import printable

_MOST_LISTED = 10  # of class names, of left-out arrays, and of numbered columns that are all alike
_LONGEST_CLASS_NAME = 40


class Part(NamedTuple):
    number: PartNumber
    total_rows: int

    @property
    def rows(self) -> range:
        return rows_of_part(self.number.index, self.number.count, self.total_rows)


def part_of(description: Description) -> Part | None:
    part = description.part
    return Part(PartNumber(part.index, part.count), part.total_rows) if part else None


def print_dataset(
    console: Console,
    name: str,
    schema: Schema,
    *,
    left_out: Mapping[str, str],
    notes: Sequence[str],
    warnings: Sequence[str],
    places: Sequence[str] = (),
    part: Part | None = None,
) -> None:
    console.print(printable(headline(name, schema, places, part)), style="bold", soft_wrap=True)
    with console.capture() as table:
        console.print(Padding(_field_table(schema), (0, 0, 0, 2), expand=False))
    print(re.sub(r" +$", "", table.get(), flags=re.MULTILINE), end="", file=console.file)
    remarks = [
        *([("part", format_part(part), "none")] if part else []),
        *(("lengths", text, "none") for text in _lengths(schema.varying)),
        *(("left out", text, "dim") for text in _left_out(left_out)),
        *(("note", text, "dim") for text in (*notes, *advice_on(schema))),
        *(("warning", text, "yellow") for text in warnings),
    ]
    for kind, text, style in remarks:
        # The terminal wraps these itself, so that a SOURCE in them can be copied whole.
        console.print(f"  {kind}: {printable(text)}", style=style, soft_wrap=True)
    console.print()


def print_warnings(console: Console, warnings: Sequence[str]) -> None:
    """Those that concern more than one dataset."""
    for text in warnings:
        console.print(f"warning: {printable(text)}", style="yellow", soft_wrap=True)


def as_json(
    schema: Schema, *, left_out: Mapping[str, str], notes: Sequence[str], part: Part | None = None
) -> dict[str, object]:
    return {
        **({"part": _part_facts(part)} if part else {}),
        "rows": schema.rows,
        "bytes": _size(schema),
        "fields": [
            {
                "name": field.name,
                "shape": list(field.shape),
                "stored": field.dtype.name,
                "delivered": field.delivered.name,
                "bytes": _size(schema, [field]),
                "classes": field.classes and list(field.classes),
                "is_image": field.is_image,
                **(_varying_facts(field) if isinstance(field, VaryingSpec) else {}),
            }
            for field in schema.all_fields.values()
        ],
        "left_out": dict(left_out),
        "notes": [*notes, *advice_on(schema)],
    }


def _part_facts(part: Part) -> dict[str, int]:
    return {**vars(part.number), "first_row": part.rows.start, "total_rows": part.total_rows}


def format_part(part: Part) -> str:
    rows = f"rows {part.rows[0]:,} to {part.rows[-1]:,} of {part.total_rows:,}"
    return f"{rows}. A trainer connects to the servers of all parts at once."


def _varying_facts(field: VaryingSpec) -> dict[str, object]:
    return {
        "kind": field.kind.name.lower(),
        "lengths": [spread._asdict() for spread in field.spreads],
        "sample_rate": field.sample_rate,
    }


def format_lengths(spreads: Iterable[Mapping[str, int]]) -> str:
    """The `lengths` of a field's JSON, as in "3 to 812 (median 150)"."""
    return " by ".join(f"{each['least']:,} to {each['most']:,} (median {each['median']:,})" for each in spreads)


def headline(name: str, schema: Schema, places: Sequence[str] = (), part: Part | None = None) -> str:
    name += f", part {part.number}" if part else ""
    where = "".join(f", {'in' if 'memory' in place else 'on'} {place}" for place in places)
    return f"{name}: {schema.rows:,} row{'s' * (schema.rows != 1)}, {format_bytes(_size(schema))}{where}"


def _field_table(schema: Schema) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("field", "shape", "stored", "delivered", "size", "classes"):
        table.add_column(heading, justify="right" if heading == "size" else "left", overflow="fold")
    for family in families(list(schema.all_fields.values())):
        for group in [family] if len(family) > _MOST_LISTED else [[field] for field in family]:
            first, last = group[0], group[-1]
            table.add_row(
                printable(first.name if first is last else f"{first.name} to {last.name} ({len(group):,})"),
                str(first.shape),
                *_types(first),
                format_bytes(_size(schema, group)),
                _classes(first.classes or ()),
            )
    return table


def _types(field: AnySpec) -> tuple[str, str]:
    """As stored, and as delivered."""
    stored, delivered = field.dtype.name, field.delivered.name + " in 0..1" * field.is_image
    if not isinstance(field, VaryingSpec):
        return stored, delivered
    if field.sample_rate:
        return f"{stored} at {field.sample_rate:,} Hz", f"{delivered} in -1..1"
    return {Kind.TEXT: ("UTF-8", "text"), Kind.ENCODED_IMAGE: ("encoded", delivered)}.get(
        field.kind, (stored, delivered)
    )


def _lengths(fields: Sequence[VaryingSpec]) -> Iterator[str]:
    for field in fields[:_MOST_LISTED]:
        unit = ", in bytes" if field.kind is Kind.TEXT else ""
        yield f"{field.name}{unit}: {format_lengths(each._asdict() for each in field.spreads)}"


def _size(schema: Schema, fields: Sequence[AnySpec] | None = None) -> int:
    return sum(map(schema.bytes_of, fields or schema.all_fields.values()))


def _classes(names: Sequence[str]) -> str:
    shown = [
        printable(name if len(name) <= _LONGEST_CLASS_NAME else name[:_LONGEST_CLASS_NAME] + "...")
        for name in names[:_MOST_LISTED]
    ]
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return f"{len(names):,}: {', '.join(shown)}{more}" if names else ""


def _left_out(reasons: Mapping[str, str]) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
        yield f"{', '.join(names[:_MOST_LISTED])}{more}: {reason}"
