"""Finding a dataset on the user's own server, or else reading it, once for all the processes that want it."""

import logging
import math
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from batchwell.local.identity import Keyed
from batchwell.protocol.description import Location
from batchwell.protocol.errors import InputError
from batchwell.server.control.connection import Control, GpuOutOfReach, ServerLost
from batchwell.server.control.folder import OwnFolder
from batchwell.server.control.parcel import Parcel
from batchwell.server.planning.plan import DatasetSpec
from batchwell.server.process.adding import Reporter, read_for
from batchwell.server.process.own_server import connect_to_own
from batchwell.server.storage.provenance import Provenance

logger = logging.getLogger(__name__)

KEEP_VARIABLE = "BATCHWELL_KEEP"

_DEFAULT_KEEP_SECONDS = 600.0
_POLL_SECONDS = 0.1
_MOST_SERVERS = 4  # one may be ending and the next be killed, but a server that cannot start fails every time


class Held(NamedTuple):
    """A dataset, and the connection that holds it."""

    control: Control
    parcel: Parcel


@dataclass(frozen=True)
class Terms:
    """Where a process wants a dataset, and for how long after it has let go."""

    folder: OwnFolder
    keep_seconds: float
    device: str
    cache_dir: Path | None

    @classmethod
    def from_environment(cls, device: object, cache_dir: Path | None, folder: OwnFolder | None = None) -> "Terms":
        text = os.environ.get(KEEP_VARIABLE, "").strip()
        try:
            seconds = float(text or _DEFAULT_KEEP_SECONDS)
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < math.inf:
            raise InputError(f"{KEEP_VARIABLE} is {text!r}. Set it to a number of seconds, such as 600.")
        cache_dir = cache_dir and cache_dir.expanduser().absolute()
        return cls(folder or OwnFolder.from_environment(), seconds, str(device).strip().lower(), cache_dir)


def share(spec: DatasetSpec, terms: Terms, reporter: Reporter, *, refresh: bool = False) -> Held:
    """Hold a current copy of the dataset. With `refresh`, only one that is read from now on counts as current."""
    search = _Search(Keyed.of(spec), terms, reporter, refresh)
    servers_left = _MOST_SERVERS
    while True:
        control = connect_to_own(terms.folder)
        try:
            return Held(control, search.hold(control))
        except BaseException as error:
            control.close()
            servers_left -= 1
            if not (isinstance(error, ServerLost) and servers_left):
                raise


class _Search:
    """It outlives a connection, so that what it has found or read is not lost with the server."""

    def __init__(self, identity: Keyed, terms: Terms, reporter: Reporter, refresh: bool) -> None:
        self._spec, self._key = identity
        self._terms = terms
        self._reporter = reporter
        self._refresh = refresh
        self._oldest = time.time_ns() if refresh else 0
        self._turned_down: list[int] = []
        self._parcel: Parcel | None = None

    def hold(self, control: Control) -> Parcel:
        try:
            return control.add(self._obtain(control), keep_seconds=self._terms.keep_seconds)
        except GpuOutOfReach as error:
            if self._terms.device != "auto":
                raise
            logger.warning("Batchwell puts %r in host memory: %s", self._spec.name, str(error))
        self._terms, self._parcel = replace(self._terms, device="cpu"), None
        return self.hold(control)

    def _obtain(self, control: Control) -> Parcel:
        self._parcel = self._parcel or self._find(control)
        while self._parcel is None:
            claim = control.ask("claim", key=self._key, name=self._spec.name)
            if "reader" in claim:
                self._reporter.progress(
                    f"{self._spec.name} (read by process {claim['reader']})", claim["done"], claim["total"]
                )
                time.sleep(_POLL_SECONDS)
                self._parcel = self._find(control)
            else:  # another reader may have finished just before the claim
                self._parcel = self._find(control) or self._read(control)
        return self._parcel

    def _find(self, control: Control) -> Parcel | None:
        while found := control.find(key=self._key, skip=self._turned_down):
            parcel, _ = found
            if parcel.label.read_at < self._oldest or not self._is_current(parcel):
                control.ask("remove", read_at=parcel.label.read_at)  # now, so that its memory is free for the new copy
            elif _lies_on(parcel, self._terms.device):
                return parcel
            self._turned_down.append(parcel.label.read_at)
        return None

    def _is_current(self, parcel: Parcel) -> bool:
        return self._spec.origin is None or Provenance(**parcel.read_provenance()).is_current(self._spec)

    def _read(self, control: Control) -> Parcel:
        spec, device, cache_dir = self._spec, self._terms.device, self._terms.cache_dir
        with read_for(control, [spec], self._reporter, device, cache_dir, track=True, refresh=self._refresh) as stored:
            if spec.origin is None and Keyed.of(spec).key != self._key:
                raise InputError(
                    f"The values of {spec.name!r} changed while it was loading. Load it once they are final."
                )
            return Parcel.of(stored[0], self._key)


def _lies_on(parcel: Parcel, device: str) -> bool:
    """Whether this copy is where the process asked for one. A job with other GPUs could not map a GPU's copy."""
    placements = parcel.info().placements
    if (location := Location(placements[0].location)) is not Location.GPU:
        return device in ("auto", "cpu" if location is Location.HOST else "disk")
    if parcel.label.visible_gpus != os.environ.get("CUDA_VISIBLE_DEVICES"):
        return False
    wanted = {"cuda:0" if word == "cuda" else word for word in map(str.strip, device.split(","))}
    return device == "auto" or wanted <= {each.label.split()[0] for each in placements}
