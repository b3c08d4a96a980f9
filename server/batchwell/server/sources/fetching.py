"""Fetching many files over several connections.

The transfers run on fsspec's event loop. With a thread for each, small files would mostly wait for the GIL.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from batchwell.protocol.errors import InputError
from batchwell.server.sources.file_systems import RemoteFile
from batchwell.server.sources.object_store import ObjectStore

PIECE_BYTES = 8 << 20  # each connection holds one in memory
REPORT_SECONDS = 0.1


@dataclass
class _Transfer:
    name: str
    file: RemoteFile
    partial: Path
    pieces_left: int


_Piece = tuple[_Transfer, range | None]  # None for the whole file


class Fetcher:
    """Writes each file into `folder`, and then calls `arrived` with its name and its path there. It runs once."""

    def __init__(self, store: ObjectStore, folder: Path, arrived: Callable[[str, Path], None]) -> None:
        self._store = store
        self._folder = folder
        self._arrived = arrived
        self._threads = ThreadPoolExecutor(store.system.connections)  # for a file system that is not async
        self._finished: deque[_Transfer] = deque()
        self._lock = threading.Lock()
        self._done = 0
        self._is_stopped = False

    def run(self, files: Mapping[str, RemoteFile], report: Callable[[int], None]) -> None:
        """`report` gets the bytes done so far, and may raise to cancel. One failure ends the other transfers."""
        from fsspec.asyn import get_loop

        with self._threads:
            job = asyncio.run_coroutine_threadsafe(self._fetch_all(self._pieces(files)), get_loop())
            try:
                is_running = True
                while is_running:
                    is_running = bool(wait([job], REPORT_SECONDS).not_done)
                    for _ in range(len(self._finished)):
                        transfer = self._finished.popleft()
                        self._arrived(transfer.name, transfer.partial)
                    report(self._done)
                job.result()
            finally:
                self._is_stopped = True
                wait([job])

    def _pieces(self, files: Mapping[str, RemoteFile]) -> Iterator[_Piece]:
        """Streaming a file whole is cheaper, so it is split only if it is more than one connection's share."""
        system = self._store.system
        share = max(PIECE_BYTES, sum(file.size or 0 for file in files.values()) // system.connections)
        for number, (name, file) in enumerate(files.items()):
            size, partial = file.size or 0, self._folder / str(number)
            if system.reads_ranges and size > share:
                starts = range(0, size, PIECE_BYTES)
                transfer = _Transfer(name, file, partial, len(starts))
                yield from ((transfer, range(start, min(start + PIECE_BYTES, size))) for start in starts)
            else:
                yield _Transfer(name, file, partial, 1), None

    async def _fetch_all(self, pieces: Iterator[_Piece]) -> None:
        running = workers = {asyncio.create_task(self._work(pieces)) for _ in range(self._store.system.connections)}
        try:
            while running and not self._is_stopped:
                ended, running = await asyncio.wait(
                    running, timeout=REPORT_SECONDS, return_when=asyncio.FIRST_EXCEPTION
                )
                for worker in ended:
                    worker.result()
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)

    async def _work(self, pieces: Iterator[_Piece]) -> None:
        for transfer, span in pieces:
            await (self._fetch_span(transfer, span) if span else self._fetch_whole(transfer))
            transfer.pieces_left -= 1
            if not transfer.pieces_left:
                self._finished.append(transfer)

    async def _fetch_span(self, transfer: _Transfer, span: range) -> None:
        with self._store.explaining(transfer.file.path):
            content = await self._store.system.read(transfer.file.path, span.start, span.stop)
        self._check_size(transfer, len(span), len(content))
        with open(os.open(transfer.partial, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(span.start)
            file.write(content)
        self._advance(len(content))

    async def _fetch_whole(self, transfer: _Transfer) -> None:
        with self._store.explaining(transfer.file.path):
            await self._store.system.download(transfer.file.path, transfer.partial, self._advance, self._threads)
        self._check_size(transfer, transfer.file.size, transfer.partial.stat().st_size)

    def _check_size(self, transfer: _Transfer, expected: int | None, size: int) -> None:
        if expected not in (None, size):
            raise InputError(
                f"{self._store.label}: {size:,} bytes of {transfer.name!r} came, where {expected:,} were due. "
                "If it changed while it was downloading, start again when it is complete."
            )

    def _advance(self, count: int) -> None:
        if self._is_stopped:  # a thread cannot be cancelled
            raise InputError("The download was stopped.")
        with self._lock:
            self._done += count
