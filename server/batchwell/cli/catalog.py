"""`batchwell add`, `remove` and `stop`, which change a running server of this user's on this machine."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from batchwell.cli import controlling, options
from batchwell.cli.configuration import Configuration
from batchwell.protocol.errors import format_bytes
from batchwell.server.subprocesses import thread_limits
from batchwell.server.terminal import plain_console, printable

Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="The server. By default BATCHWELL_ADDRESS, then localhost:50051, then `own`, the one that `load` starts.",
        show_default=False,
    ),
]

_PLACING = [option for option in options.SERVING if option.name in ("device", "cache_dir")]


@options.takes(Placing=_PLACING, Reading=options.READING)
def add(*, address: Address = None, **flags: Any) -> None:
    """Load datasets here, and give them to a running server. This user's own server is started if need be."""
    os.environ.update(thread_limits())  # before NumPy is imported
    from batchwell.cli import report
    from batchwell.local.sharing import Terms, share
    from batchwell.protocol.description import Description
    from batchwell.server.process.adding import add_by_name, reporting

    address = controlling.address_to_change(address)
    configuration = Configuration.gather(flags)
    specs = configuration.specs()
    device, cache_dir = configuration.values.get("device", "auto"), configuration.values.get("cache_dir")
    with reporting() as reporter:
        if address == controlling.own_folder().address:
            terms = Terms.from_environment(device, cache_dir)
            held = [share(spec, terms, reporter) for spec in specs]  # each until the last is read
            added = [(Description.from_proto(each.parcel.info()), each.parcel.label.warnings) for each in held]
            for each in held:
                each.control.close()
            ending = f"added to this user's own server, for {terms.keep_seconds:g} s after its last use"
        else:
            with controlling.control_of(address) as control:
                stored = add_by_name(control, specs, reporter, device, cache_dir)
            added = [(each.description, list(each.warnings)) for each in stored]
            ending = f"added to {address}"
    console = plain_console()
    for description, warnings in added:
        report.print_dataset(
            console,
            description.name,
            description.schema,
            left_out=description.left_out,
            notes=(),
            warnings=warnings,
            places=[placement.label for placement in description.placements],
            part=report.part_of(description),
        )
    print(ending)


def remove(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As `batchwell status` shows it.", show_default=False)],
    address: Address = None,
) -> None:
    """Take a dataset off a running server. Trainers that have it mapped go on."""
    with controlling.control_of(controlling.address_to_change(address)) as control:
        datasets = control.ask("remove", name=name)["datasets"]
    print(printable(f"removed {name!r}"))
    _print_holders(datasets, "{size} of {name!r} stay in memory for as long as these processes hold it: {pids}")


def stop(address: Address = None) -> None:
    """Stop a server, and wait until it has ended."""
    address = controlling.address_to_change(address)
    with controlling.control_of(address) as control:
        status = control.stop_server()
    if address == controlling.own_folder().address:
        print("stopped this user's own server")
        _print_holders(status["datasets"], "these processes keep {name!r} ({size}), and go on if they use it: {pids}")
    else:
        print(f"stopped {address}")
        _print_holders(status["datasets"], "these trainers of {name!r} now wait for another server: {pids}")


def _print_holders(datasets: Sequence[dict[str, Any]], line: str) -> None:
    for each in datasets:
        if pids := ", ".join(map(str, each["holders"])):
            print(printable(line.format(name=each["name"], size=format_bytes(each["bytes"]), pids=pids)))
