"""Fetching many files over several connections."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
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


class Fetcher:
    """Writes each file into `folder`, and then calls `arrived` with its name and its path there, on any thread."""

    def __init__(self, store: ObjectStore, folder: Path, arrived: Callable[[str, Path], None]) -> None:
        self._store = store
        self._folder = folder
        self._arrived = arrived
        self._lock = threading.Lock()
        self._done = 0
        self._is_stopped = False

    def run(self, files: Mapping[str, RemoteFile], report: Callable[[int], None]) -> None:
        """`report` gets the bytes done so far, and may raise to cancel. One failure ends the other transfers."""
        pieces = self._pieces(files)
        connections = self._store.system.connections
        with ThreadPoolExecutor(connections) as threads:
            try:
                running = {threads.submit(self._work, pieces) for _ in range(connections)}
                while running:
                    ended, running = wait(running, REPORT_SECONDS, FIRST_EXCEPTION)
                    for thread in ended:
                        thread.result()
                    report(self._done)
            finally:
                self._is_stopped = True

    def _pieces(self, files: Mapping[str, RemoteFile]) -> Iterator[tuple[_Transfer, range | None]]:
        """Each range of bytes to fetch, or None for a whole file."""
        for number, (name, file) in enumerate(files.items()):
            size = (file.size or 0) if self._store.system.reads_ranges else 0
            spans = [range(start, min(start + PIECE_BYTES, size)) for start in range(0, size, PIECE_BYTES)]
            transfer = _Transfer(name, file, self._folder / str(number), len(spans) or 1)
            for span in spans or [None]:
                yield transfer, span

    def _work(self, pieces: Iterator[tuple[_Transfer, range | None]]) -> None:
        while not self._is_stopped:
            with self._lock:
                if not (piece := next(pieces, None)):
                    return
            transfer, span = piece
            if span:
                self._fetch_span(transfer, span)
            else:
                self._fetch_whole(transfer)
            with self._lock:
                transfer.pieces_left -= 1
                is_whole = not transfer.pieces_left
            if is_whole:
                self._arrived(transfer.name, transfer.partial)

    def _fetch_span(self, transfer: _Transfer, span: range) -> None:
        with self._store.explaining(transfer.file.path):
            content = self._store.system.read(transfer.file.path, span.start, span.stop)
        self._check_size(transfer, len(span), len(content))
        with open(os.open(transfer.partial, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(span.start)
            file.write(content)
        self._advance(len(content))

    def _fetch_whole(self, transfer: _Transfer) -> None:
        with self._store.explaining(transfer.file.path):
            self._store.system.download(transfer.file.path, transfer.partial, self._advance)
        self._check_size(transfer, transfer.file.size, transfer.partial.stat().st_size)

    def _check_size(self, transfer: _Transfer, expected: int | None, size: int) -> None:
        if expected not in (None, size):
            raise InputError(
                f"{self._store.label}: {size:,} bytes of {transfer.name!r} came, where {expected:,} were due. "
                "If it changed while it was downloading, start again when it is complete."
            )

    def _advance(self, count: int) -> None:
        if self._is_stopped:
            raise InputError("The download was stopped.")
        with self._lock:
            self._done += count
