"""The server's end of the control socket. It answers only processes of its own user.

    request     does
    status      tells who holds each dataset, when it will be dropped, and who is reading one
    find        gives a dataset's parcel: by its id, or the newest with a key
    add         serves a parcel, and holds it for as long as the connection lasts
    remove      removes the datasets of a name, or one read of a dataset
    claim       makes the connection the only reader of a key, or tells how far that reader has come
    report      tells that progress
    reserve     announces the host memory that the reader will take
    make_room   drops idle datasets
    stop        ends the server

A holder is also sent the notices "removed" and "stopping".
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any

from batchwell.protocol.description import Location
from batchwell.protocol.errors import BatchwellError, InputError, format_bytes, unknown_name
from batchwell.protocol.ownership import peer_of
from batchwell.protocol.segments.cuda import CudaError
from batchwell.server.control import messages
from batchwell.server.control.connection import VERSION
from batchwell.server.control.messages import Body, Descriptor
from batchwell.server.control.parcel import Parcel
from batchwell.server.release import release
from batchwell.server.serving.catalog import Catalog, Served
from batchwell.server.serving.keeper import Holder, Keeper, Kept
from batchwell.server.serving.throttled_log import ThrottledLog
from batchwell.server.stored import Stored
from batchwell.server.terminal import printable

logger = logging.getLogger(__name__)

_Answer = tuple[Body, list[Descriptor]]


@dataclass
class _Reading:
    """A dataset that a caller is reading. Sizes are in bytes."""

    key: str
    name: str
    pid: int
    done: int = 0
    total: int = 0
    reserved: int = 0

    @property
    def unallocated(self) -> int:
        return self.reserved - min(self.done, self.reserved)


class ControlService:
    def __init__(self, catalog: Catalog, keeper: Keeper) -> None:
        self.catalog = catalog
        self.keeper = keeper
        self.readings: dict[_Caller, _Reading] = {}
        self.adding = asyncio.Lock()  # held while a new dataset is being mapped
        self.on_empty: Callable[[], None] = lambda: None  # with no dataset and no caller left
        self._callers: set[asyncio.Task[None]] = set()
        self._log = ThrottledLog(logging.WARNING)
        keeper.on_drop = self._check_if_empty

    @contextlib.asynccontextmanager
    async def accepting(self, listener: socket.socket) -> AsyncIterator[None]:
        """Answer on a listening socket, and close it at the end."""
        self._listener = listener
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept)
        try:
            yield
        finally:
            self._stop_accepting()
            for task in self._callers:
                task.cancel()
            await asyncio.gather(*self._callers, return_exceptions=True)

    def end_server(self, why: str) -> None:
        """Whoever connects from now on finds no server, and whoever was about to be accepted is cut off."""
        if self._stop_accepting():
            logger.info("Ending, since %s", why)
            os.kill(os.getpid(), signal.SIGTERM)

    def _stop_accepting(self) -> bool:
        if was_accepting := self._listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
        return was_accepting

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:  # out of descriptors, most likely
            self._log.write(f"Cannot accept on the control socket: {error.strerror}")
            time.sleep(0.01)
            return
        peer = peer_of(connection)
        if peer.uid != os.geteuid():
            self._log.write(f"Refused process {peer.pid} of user {peer.uid} on the control socket")
            connection.close()
            return
        task = asyncio.create_task(_Caller(self, connection, peer.pid).serve())
        self._callers.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._callers.remove(task)
        self._check_if_empty()

    def _check_if_empty(self) -> None:
        if not (self._callers or self.keeper.kept):
            self.on_empty()


class _Caller:
    """One connection. Each `on_` method answers a request."""

    def __init__(self, service: ControlService, connection: socket.socket, pid: int) -> None:
        self._service = service
        self._catalog, self._keeper = service.catalog, service.keeper
        self._connection = connection
        self._holder = Holder(pid, self._notify)
        self._holds = contextlib.ExitStack()

    async def serve(self) -> None:
        self._connection.setblocking(False)
        with self._connection, self._holds, contextlib.suppress(OSError, ValueError):
            self._holds.callback(self._service.readings.pop, self, None)
            while True:
                await _readable(self._connection)
                messages.send(self._connection, *await self._answer(*messages.receive(self._connection)))

    async def _answer(self, message: Body, descriptors: list[Descriptor]) -> _Answer:
        try:
            if message["version"] != VERSION:
                raise InputError(f"it runs release {release()} of Batchwell. Use that release to change it.")
            answer = await getattr(self, f"on_{message['request']}")(*descriptors, **message["arguments"])
        except CudaError as error:
            return {"error": f"it cannot map the GPU's copy: {error}. Use --device cpu.", "is_of_gpu": True}, []
        except BatchwellError as error:
            return {"error": str(error)}, []
        except Exception as error:
            logger.exception("A request on the control socket failed")
            return {"error": f"the request failed: {error!r}"}, []
        return answer if isinstance(answer, tuple) else (answer or {}, [])

    def _notify(self, notice: str) -> None:
        with contextlib.suppress(OSError):
            messages.send(self._connection, {"notice": notice})

    async def on_status(self) -> Body:
        log = os.path.realpath("/proc/self/fd/2")
        return {
            "pid": os.getpid(),
            "log": log if os.path.isfile(log) else None,
            "loading": self._catalog.loading,
            "part": self._catalog.part and str(self._catalog.part),
            "datasets": list(map(_describe, self._keeper.kept.values())),
            "reading": [
                {"name": each.name, "pid": each.pid, "bytes_done": each.done, "bytes_total": each.total}
                for each in self._service.readings.values()
            ],
        }

    async def on_find(self, *, id: str = "", key: str = "", skip: list[int] | None = None) -> _Answer | None:
        """`skip` has the `read_at` of each copy that the caller has turned down."""
        async with self._service.adding:  # it may be the one that is wanted
            pass
        for kept in [each for each in self._keeper.kept.values() if not each.dataset.is_whole]:
            self._keeper.remove(kept)
        found = [
            (parcel, kept.dataset.is_removed)
            for kept in self._keeper.kept.values()
            if (parcel := kept.parcel) and parcel.label.read_at not in (skip or ()) and kept.dataset.is_whole
            if (parcel.label.id == id if id else parcel.label.key == key and not kept.dataset.is_removed)
        ]
        if not found:
            return None
        parcel, is_removed = max(found, key=lambda each: each[0].label.read_at)
        return {"label": parcel.label._asdict(), "is_removed": is_removed}, parcel.descriptors

    async def on_add(
        self, *descriptors: Descriptor, label: Body, keep_seconds: float | None = None, is_removed: bool = False
    ) -> _Answer:
        parcel = Parcel.received(label, descriptors)
        if self._catalog.loading:
            raise InputError("it is still loading its datasets. Try again once it is ready.")
        async with self._service.adding:
            kept = self._equal_to(parcel) or self._add(
                await asyncio.to_thread(lambda: serve_and_close(parcel.unpack())), parcel, is_removed
            )
        assert kept.parcel is not None
        if parcel.label.read_at > kept.parcel.label.read_at and not is_removed:  # read again, with the same result
            kept.parcel = replace(parcel, segments=kept.parcel.segments)
            kept.dataset.is_removed = False
        kept.keep_seconds = keep_seconds
        self._holds.enter_context(self._keeper.holding(kept.dataset, self._holder))
        self._service.readings.pop(self, None)
        return {"label": kept.parcel.label._asdict()}, kept.parcel.descriptors

    def _equal_to(self, parcel: Parcel) -> Kept | None:
        return self._keeper.with_id(parcel.label.id) if self._catalog.is_by_content else None

    def _add(self, dataset: Served, parcel: Parcel, is_removed: bool) -> Kept:
        name, placements = dataset.description.name, dataset.description.placements
        if not self._catalog.is_by_content and name in self._catalog.datasets:
            raise InputError(f"it already serves {name!r}. Remove that first, or choose another name.")
        dataset.is_removed = is_removed
        where = " and ".join(each.label for each in placements)
        size, pid = format_bytes(placements[0].size), self._holder.pid
        logger.info("Process %d added '%s': %s in %s", pid, printable(name), size, where, extra={"dataset": name})
        return self._keeper.add(dataset, parcel)

    async def on_remove(self, *, name: str | None = None, read_at: int | None = None) -> Body:
        listed = [each for each in self._keeper.kept.values() if not each.dataset.is_removed]
        if name is None:
            chosen = [each for each in listed if each.parcel and each.parcel.label.read_at == read_at]
        elif not (chosen := [each for each in listed if each.name == name]):
            raise InputError(unknown_name("dataset", name, self._catalog.datasets))
        removed = list(map(_describe, chosen))
        for kept in chosen:
            self._keeper.remove(kept)
        await self._keeper.until_unmapped()
        return {"datasets": removed}

    async def on_claim(self, *, key: str, name: str) -> Body:
        readings = self._service.readings
        if other := next((each for caller, each in readings.items() if each.key == key and caller is not self), None):
            return {"reader": other.pid, "done": other.done, "total": other.total}
        readings[self] = _Reading(key, name, self._holder.pid)
        return {}

    async def on_report(self, *, done: int, total: int) -> None:
        if reading := self._service.readings.get(self):
            reading.done, reading.total = done, total

    async def on_reserve(self, *, size: int) -> Body:
        if reading := self._service.readings.get(self):
            reading.reserved, reading.done = size, 0
        return {"others": sum(each.unallocated for each in self._service.readings.values() if each is not reading)}

    async def on_make_room(self, *, location: int, size: int) -> Body:
        has_dropped = self._keeper.make_room(Location(location), size)
        await self._keeper.until_unmapped()
        return {"has_dropped": has_dropped}

    async def on_stop(self) -> Body:
        os.dup(self._connection.fileno())  # never closed, so that the caller sees when this process has ended
        for holder in {holder for kept in self._keeper.kept.values() for holder in kept.holders}:
            holder.notify("stopping")
        self._service.end_server(f"process {self._holder.pid} asked for it")
        return await self.on_status()


def serve_and_close(stored: Stored) -> Served:
    """Map a dataset, and close its descriptors once nothing refers to it, not even a call that is still running."""
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(stored.close)
        dataset = Served(stored)
        weakref.finalize(dataset, on_failure.pop_all().close).atexit = False
    return dataset


def _describe(kept: Kept) -> dict[str, Any]:
    return {
        "name": kept.name,
        "fingerprint": kept.dataset.description.fingerprint,
        "bytes": kept.size,
        "placements": [each.label for each in kept.dataset.description.placements],
        "removed": kept.dataset.is_removed,
        "holders": sorted({holder.pid for holder in kept.holders}),
        "keep_seconds": kept.keep_seconds,
        "drops_in_seconds": None if kept.drops_at is None else max(kept.drops_at - time.monotonic(), 0),
    }


async def _readable(connection: socket.socket) -> None:
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_ready.set)
    try:
        await is_ready.wait()
    finally:
        loop.remove_reader(connection)
