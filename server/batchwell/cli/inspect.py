"""`batchwell inspect`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from batchwell.cli import options
from batchwell.cli.configuration import Configuration
from batchwell.cli.controlling import trainer_address
from batchwell.server.settings import PartNumber

if TYPE_CHECKING:
    from batchwell.cli.report import Part
    from batchwell.protocol.schema import Schema
    from batchwell.server.planning.plan import Plan


class _Shown(NamedTuple):
    plan: "Plan"
    schema: "Schema"  # of what one server holds
    part: "Part | None"
    snippet: str


@options.takes(Serving=[options.PART], Reading=options.READING)
def inspect(
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
    preview: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Draw a contact sheet of the image-like fields, with labels."),
    ] = None,
    **flags: Any,
) -> None:
    """Show what `serve` would serve, and trainer code to paste."""
    from batchwell.server.planning import class_warnings
    from batchwell.server.process.progress import show_progress

    configuration = Configuration.gather(flags)
    part, specs = configuration.part(), configuration.specs()
    with show_progress() as progress:
        for spec in specs:
            spec.download(progress)
    plans = [spec.plan() for spec in specs]
    warnings = class_warnings([(plan.name, plan.schema) for plan in plans])
    address = trainer_address(configuration.values.get("listen"))
    (_print_json if as_json else _print_tables)([_shown(plan, part, address) for plan in plans], warnings)
    if preview:
        from batchwell.cli.preview import draw_preview

        draw_preview(plans, preview)


def _shown(plan: "Plan", part: PartNumber | None, address: str | None) -> _Shown:
    from batchwell.cli.report import Part
    from batchwell.cli.snippet import trainer_snippet
    from batchwell.server.planning.cutting import Cut

    if part is None:
        return _Shown(plan, plan.schema, None, trainer_snippet(plan.name, plan.schema, address))
    snippet = trainer_snippet(plan.name, plan.schema, address, part.count)
    return _Shown(plan, Cut(plan, part).schema, Part(part, plan.schema.rows), snippet)


def _print_tables(shown: list[_Shown], warnings: list[str]) -> None:
    from batchwell.cli import report
    from batchwell.server.terminal import plain_console

    console = plain_console()
    for plan, schema, part, _ in shown:
        report.print_dataset(
            console, plan.name, schema, left_out=plan.left_out, notes=plan.notes, warnings=plan.warnings, part=part
        )
    report.print_warnings(console, warnings)
    console.print("# A trainer, once `batchwell serve` runs with the same sources and options:", style="dim")
    print("\n\n".join(each.snippet for each in shown))  # neither wrapped nor indented, so that it can be pasted


def _print_json(shown: list[_Shown], warnings: list[str]) -> None:
    from batchwell.cli import report

    datasets = [
        {
            "name": plan.name,
            **report.as_json(schema, left_out=plan.left_out, notes=plan.notes, part=part),
            "warnings": plan.warnings,
            "snippet": snippet,
        }
        for plan, schema, part, snippet in shown
    ]
    print(json.dumps({"datasets": datasets, "warnings": warnings}, indent=2))
