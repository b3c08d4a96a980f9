"""Reading datasets in this process for a server that is already running."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from batchwell.protocol.description import Location
from batchwell.protocol.errors import InputError, ServerUnavailable
from batchwell.server.control.connection import Control
from batchwell.server.control.parcel import Parcel
from batchwell.server.planning.plan import DatasetSpec
from batchwell.server.process.gpu_helper import GpuHelper
from batchwell.server.process.progress import show_progress
from batchwell.server.progress import Progress
from batchwell.server.settings import PartNumber
from batchwell.server.storage import store
from batchwell.server.stored import Stored

_REPORT_SECONDS = 0.1


class Reporter:
    """Shows a read's progress, tells the server of it, and asks for room. A lost server does not stop the read."""

    def __init__(self, progress: Progress) -> None:
        self.control: Control | None = None  # while this process reads
        self._progress = progress
        self._report_due = 0.0

    def progress(self, name: str, done: int, total: int) -> None:
        self._progress(name, done, total)
        if (now := time.monotonic()) >= self._report_due:
            self._report_due = now + _REPORT_SECONDS
            self._ask("report", done=done, total=total)

    def reserve(self, size: int) -> int:
        return int(self._ask("reserve", size=size).get("others", 0))

    def make_room(self, location: Location, size: int) -> bool:
        return bool(self._ask("make_room", location=location, size=size).get("has_dropped"))

    def _ask(self, request: str, **arguments: Any) -> Mapping[str, Any]:
        try:
            return self.control.ask(request, **arguments) if self.control else {}
        except ServerUnavailable:
            return {}


@contextlib.contextmanager
def reporting() -> Iterator[Reporter]:
    with show_progress() as progress:
        yield Reporter(progress)


@contextlib.contextmanager
def read_for(
    control: Control,
    specs: Sequence[DatasetSpec],
    reporter: Reporter,
    device: str,
    cache_dir: Path | None,
    *,
    track: bool = False,
    refresh: bool = False,
) -> Iterator[list[Stored]]:
    """The datasets, placed beside those that the server holds. CUDA stays uninitialised in this process."""
    reporter.control = control
    with contextlib.closing(GpuHelper()) as gpus:
        stored = store(
            specs,
            device=device,
            cache_dir=cache_dir,
            progress=reporter.progress,
            gpus=gpus,
            neighbours=reporter,
            track=track,
            refresh=refresh,
        )
    try:
        yield stored
    finally:
        for each in stored:
            each.close()


def add_by_name(
    control: Control, specs: Sequence[DatasetSpec], reporter: Reporter, device: str, cache_dir: Path | None
) -> list[Stored]:
    """Give datasets to a server that keeps them until they are removed. The results' descriptors are closed.

    A server that holds a part gets the same part of these.
    """
    status = control.ask("status")
    if status["loading"]:
        raise InputError(f"{control.server} is still loading its datasets. Try again once it is ready.")
    taken = {each["name"] for each in status["datasets"] if not each["removed"]}
    for spec in specs:  # now, and not after a long read
        if spec.name in taken:
            raise InputError(
                f"{control.server} already serves {spec.name!r}. Remove that first, or choose another name."
            )
    if (other := control.ask("claim", key=specs[0].name, name=specs[0].name).get("reader")) is not None:
        raise InputError(f"Process {other} is already adding {specs[0].name!r} to {control.server}.")
    if status["part"]:
        specs = [spec.for_part(PartNumber.parse(status["part"])) for spec in specs]
    with read_for(control, specs, reporter, device, cache_dir) as stored:
        for each in stored:
            control.add(Parcel.of(each))
    return stored
