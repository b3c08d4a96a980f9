"""Shows how far loading has come, on standard error."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

from batchwell.protocol.errors import format_bytes
from batchwell.server.process import logs
from batchwell.server.progress import Progress
from batchwell.server.terminal import plain_console, printable

if TYPE_CHECKING:
    from rich.console import Console

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback `(dataset, bytes_done, bytes_total)`, which any thread may call.

    A terminal gets a bar for each dataset. Anything else gets a line every few seconds, so none for a
    quick load.
    """
    with ExitStack() as stack:
        lock = threading.Lock()
        shown: list[Progress] = []

        def update(dataset: str, done: int, total: int) -> None:
            with lock:
                if not shown:  # only now, since a dataset that is held already has no progress to show
                    shown.append(stack.enter_context(_display()))
            shown[0](dataset, done, total)

        yield update


def _display() -> AbstractContextManager[Progress]:
    console = plain_console(stderr=True)
    if console.is_terminal and not console.is_dumb_terminal and not logs.is_json():
        return _bars(console)
    return nullcontext(_periodic_lines())


@contextmanager
def _bars(console: "Console") -> Iterator[Progress]:
    from rich import progress

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,  # it may be a pipe that waits for the ready line
    )
    tasks: dict[str, progress.TaskID] = {}
    lock = threading.Lock()

    def update(dataset: str, done: int, total: int) -> None:
        with lock:
            if dataset not in tasks:
                tasks[dataset] = bars.add_task(f"loading {printable(dataset)}", total=total)
            bars.update(tasks[dataset], completed=done, total=total)

    with bars:
        # A server that is killed while it loads cannot show the cursor again.
        console.show_cursor()
        yield update


def _periodic_lines() -> Progress:
    lock = threading.Lock()
    last_line = time.monotonic()

    def update(dataset: str, done: int, total: int) -> None:
        nonlocal last_line
        with lock:
            now = time.monotonic()
            if now - last_line < _SECONDS_BETWEEN_LINES:
                return
            last_line = now
        share = f"{done * 100 // max(total, 1)}% ({format_bytes(done)} of {format_bytes(total)})"
        line = f"loading {printable(dataset)}: {share}"
        if logs.is_json():
            logs.log.info("%s", line, extra={"dataset": dataset, "bytes_done": done, "bytes_total": total})
        else:
            print(line, file=sys.stderr, flush=True)

    return update
