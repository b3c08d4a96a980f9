"""`batchwell status`."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchwell.cli import controlling, reaching
from batchwell.protocol.errors import BatchwellError, ServerUnavailable, format_bytes
from batchwell.server.terminal import plain_console, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from batchwell.client.link.endpoint import Endpoint

Status = dict[str, Any]  # what --json prints

_REFRESH_SECONDS = 1


def status(
    address: reaching.Address = None,
    *,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each server.")] = False,
    health: Annotated[
        bool,
        typer.Option(
            "--health", help="Only exit with 0 if it is serving. Beside the server, it needs no token or TLS."
        ),
    ] = False,
    token_file: reaching.TokenFile = None,
    tls: reaching.UseTls = False,
    tls_ca: reaching.TlsCa = None,
    tls_cert: reaching.TlsCert = None,
    tls_key: reaching.TlsKey = None,
) -> None:
    """Show a server's datasets, where they lie and who holds them, and its trainers with their rates."""
    endpoints = reaching.endpoints(
        address, None if health else token_file, tls, tls_ca, tls_cert, tls_key, may_be_own=not health
    )
    if health:
        for endpoint in endpoints:
            _require_serving(endpoint)
    elif watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(endpoints, as_json)
    else:
        statuses = [_fetch_status(endpoint) for endpoint in endpoints]
        _print([each for each in statuses if "error" not in each], as_json)
        if errors := [each["error"] for each in statuses if "error" in each]:
            raise BatchwellError("\n".join(errors))


def _require_serving(endpoint: "Endpoint") -> None:
    from batchwell.client.link.channels import Interrupted

    try:
        is_serving = endpoint.is_serving()
    except Interrupted as cause:
        raise ServerUnavailable(str(cause)) from None
    if not is_serving:
        raise ServerUnavailable(f"{endpoint.address} is not serving: it is loading or stopping.")
    print(f"{endpoint.address} is serving")


def _fetch_status(endpoint: "Endpoint") -> Status:
    from batchwell.cli import report
    from batchwell.client.link.channels import Interrupted
    from batchwell.protocol.description import Description

    try:
        answer = endpoint.status()
        descriptions = [Description.from_proto(info) for info in answer.datasets]
    except Interrupted as cause:
        return {"address": endpoint.address, "error": f"No Batchwell server answers at {cause}"}
    except (BatchwellError, ValueError) as error:
        return {"address": endpoint.address, "error": str(error)}
    datasets = [
        {
            "name": each.name,
            "fingerprint": each.fingerprint,
            "varying_fingerprint": each.varying_fingerprint,
            "placements": [placement.label for placement in each.placements],
            **report.as_json(each.schema, left_out=each.left_out, notes=(), part=report.part_of(each)),
        }
        for each in descriptions
    ]
    trainers = [
        {
            **{field.name: getattr(each.progress, field.name) for field in each.progress.DESCRIPTOR.fields},
            "seconds_since_report": each.seconds_since_report,
        }
        for each in sorted(answer.trainers, key=lambda each: (each.progress.host, each.progress.pid, each.progress.id))
    ]
    status = {
        "address": endpoint.address,
        "version": answer.version,
        "uptime_seconds": answer.uptime_seconds,
        "loading": answer.loading,
        "open_streams": answer.open_streams,
        "datasets": datasets,
        "trainers": trainers,
    }
    with contextlib.suppress(BatchwellError), controlling.control_of(endpoint.address) as control:
        _add_holders(status, control.ask("status"))
    return status


def _add_holders(status: Status, private: Status) -> None:
    """What a server tells only its own user, on its own machine."""
    status |= {key: private[key] for key in ("pid", "log", "reading")}
    status["removed"] = [each for each in private["datasets"] if each["removed"]]
    kept = [each for each in private["datasets"] if not each["removed"]]
    for dataset in status["datasets"]:  # both lists are oldest first, but either may be a moment newer
        if same := [each for each in kept if all(each[key] == dataset[key] for key in ("name", "fingerprint"))]:
            kept.remove(same[0])
            dataset |= {key: same[0][key] for key in ("holders", "keep_seconds", "drops_in_seconds")}


def _watch(endpoints: Sequence["Endpoint"], as_json: bool) -> None:
    from rich.console import Group
    from rich.live import Live

    def refreshes() -> Iterator[list[Status]]:
        while True:
            yield [_fetch_status(endpoint) for endpoint in endpoints]
            time.sleep(_REFRESH_SECONDS)

    console = plain_console()
    if as_json or not console.is_terminal:
        for statuses in refreshes():
            _print(statuses, as_json)
    else:
        with Live(console=console, auto_refresh=False) as live:
            for statuses in refreshes():
                live.update(Group(*(part for each in statuses for part in _render(each))), refresh=True)


def _print(statuses: Sequence[Status], as_json: bool) -> None:
    console = plain_console()
    for each in statuses:
        if as_json:
            print(json.dumps(each), flush=True)
        else:
            for part in _render(each):
                console.print(part)


def _render(status: Status) -> Iterator["RenderableType"]:
    from rich.text import Text

    from batchwell.cli.report import format_lengths

    if "error" in status:
        yield Text(printable(status["error"]), style="yellow")
        return
    state = "loading" if status["loading"] else "serving"
    uptime = timedelta(seconds=round(status["uptime_seconds"]))
    yield Text(printable(f"{status['address']}: {state}, up {uptime}, release {status['version']}"), style="bold")
    if "pid" in status:
        yield Text(printable(f"process {status['pid']}" + (f", logging to {status['log']}" if status["log"] else "")))
    datasets = [
        (*_name_and_rows(d), format_bytes(d["bytes"]), " and ".join(d["placements"]), d["fingerprint"])
        for d in status["datasets"]
    ]
    varying = [
        (d["name"], field["name"], tuple(field["shape"]), format_lengths(field["lengths"]))
        for d in status["datasets"]
        for field in d["fields"]
        if "lengths" in field
    ]
    trainers = [
        (
            *(t[key] for key in ("host", "pid", "dataset", "transport", "epoch")),
            f"{t['rows_per_second']:,.0f}",
            f"{t['seconds_since_report']:.0f} s ago",
        )
        for t in status["trainers"]
    ]
    if datasets:
        yield _table(("dataset", "rows", "size", "lies in", "fingerprint"), datasets)
    if held := [d for d in (*status["datasets"], *status.get("removed", ())) if "holders" in d]:
        rows = [(d["name"], ", ".join(map(str, d["holders"])) or "none", _when_dropped(d)) for d in held]
        yield _table(("dataset", "held by processes", "dropped"), rows)
    if reading := status.get("reading"):
        rows = [(r["name"], r["pid"], f"{100 * r['bytes_done'] // max(r['bytes_total'], 1)}%") for r in reading]
        yield _table(("being read", "pid", "done"), rows)
    if varying:
        yield _table(("dataset", "varying field", "shape", "lengths"), varying)
    if trainers:
        yield _table(("trainer's host", "pid", "dataset", "transport", "epoch", "rows/s", "heard"), trainers)
    elif datasets:
        yield Text("\n  No trainer has taken a batch in the last minute.", style="dim")
    yield ""


def _name_and_rows(dataset: Status) -> tuple[str, str]:
    name, rows = dataset["name"], f"{dataset['rows']:,}"
    if part := dataset.get("part"):
        return f"{name}, part {part['index']}/{part['count']}", f"{rows} of {part['total_rows']:,}"
    return name, rows


def _when_dropped(dataset: Status) -> str:
    if dataset.get("removed"):
        return f"when they let go: it is removed, and takes {format_bytes(dataset['bytes'])}"
    if dataset["keep_seconds"] is None:
        return "only by `batchwell remove`"
    if dataset["drops_in_seconds"] is None:
        return f"{dataset['keep_seconds']:g} s after they let go"
    return f"in {dataset['drops_in_seconds']:.0f} s"


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> "RenderableType":
    from rich.padding import Padding
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        is_number = heading in ("rows", "size", "pid", "epoch", "rows/s", "heard")
        table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    return Padding(table, (1, 0, 0, 2), expand=False)
