"""`batchwell serve`."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchwell.cli import controlling, options
from batchwell.cli.configuration import Configuration
from batchwell.server.process import logs
from batchwell.server.subprocesses import thread_limits

if TYPE_CHECKING:
    from batchwell.server.serving.host import Host
    from batchwell.server.stored import Stored


@options.takes(Serving=options.SERVING, Access=options.ACCESS, Reading=options.READING)
def serve(
    *,
    detach: Annotated[
        bool, typer.Option("--detach", help="Go on in the background once ready. Needs no SOURCE.")
    ] = False,
    **flags: Any,
) -> None:
    """Load datasets and serve them until stopped.

    Each option but --detach is also a variable and a TOML key: --cache-dir, BATCHWELL_CACHE_DIR, cache-dir.
    """
    if os.getpid() == 1:  # a container's first process would ignore SIGTERM until the server sets its handler
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    os.environ.update(thread_limits())  # before NumPy is imported
    # Before the file is read, so that its faults are reported in the right format too.
    logs.configure(flags["log_format"] or options.variable(options.LOG_FORMAT) or "plain")
    configuration = Configuration.gather(flags)
    values = configuration.values
    logs.configure(values.get("log_format", "plain"))
    settings = configuration.settings()
    let_go = None
    if detach:
        from batchwell.server.process.detached import fork_server

        let_go = fork_server(controlling.own_folder())
    specs = configuration.specs() if values.get("sources") or not detach else []
    specs = [spec.for_part(settings.part) for spec in specs]
    datasets: list[Stored] = []

    def load() -> list["Stored"]:
        from batchwell.server.process.progress import show_progress
        from batchwell.server.storage import store

        device, cache_dir = values.get("device", "auto"), values.get("cache_dir")
        with show_progress() as progress:
            datasets.extend(store(specs, device=device, cache_dir=cache_dir, progress=progress))
        specs.clear()  # they remember every file of the source
        gc.collect()  # plans have cycles
        if arrow := sys.modules.get("pyarrow"):  # its allocator keeps the blocks that reading freed
            arrow.default_memory_pool().release_unused()
        return datasets

    def on_ready(host: "Host") -> None:
        (_log if logs.is_json() else _print)(datasets)
        print(f"ready on {host.address}", flush=True)
        if let_go:
            let_go()

    from batchwell.server.process.lifecycle import run

    run(settings, load, on_ready)


def _print(datasets: Sequence["Stored"]) -> None:
    from batchwell.cli import report
    from batchwell.server.terminal import plain_console

    console = plain_console()
    for stored in datasets:
        description = stored.description
        report.print_dataset(
            console,
            description.name,
            description.schema,
            left_out=description.left_out,
            notes=stored.notes,
            warnings=stored.warnings,
            places=[placement.label for placement in description.placements],
            part=report.part_of(description),
        )
    report.print_warnings(console, _class_warnings(datasets))


def _log(datasets: Sequence["Stored"]) -> None:
    from batchwell.cli import report

    for stored in datasets:
        description = stored.description
        name, places = description.name, [placement.label for placement in description.placements]
        part = report.part_of(description)
        facts = report.as_json(description.schema, left_out=description.left_out, notes=stored.notes, part=part)
        facts |= {"dataset": name, "placements": places}
        logs.log.info("%s", report.headline(name, description.schema, places, part), extra=facts)
        for warning in stored.warnings:
            logs.log.warning("%s", warning, extra={"dataset": name})
    for warning in _class_warnings(datasets):
        logs.log.warning("%s", warning)


def _class_warnings(datasets: Sequence["Stored"]) -> list[str]:
    from batchwell.server.planning import class_warnings

    return class_warnings([(each.description.name, each.description.schema) for each in datasets])
