"""A local copy of what a URL names, which the readers and the cache then treat like any files.

Each URL has a folder in `downloads/`, which servers may share:

    files/       the copy
    record       a line of JSON for each file, with its version. Only files whose version has changed are fetched again.
    lock         held while the copy is updated. Its date is that of the last use.
    generation   rewritten before any change to the copy, so that a server which is reading it finds out
    partial/     files on their way
"""

import fcntl
import filecmp
import hashlib
import json
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from batchwell.protocol.errors import InputError, format_bytes
from batchwell.server.cache_folder import users_cache_folder
from batchwell.server.progress import Progress
from batchwell.server.sources import urls
from batchwell.server.sources.fetching import REPORT_SECONDS, Fetcher
from batchwell.server.sources.file_systems import RemoteFile
from batchwell.server.sources.object_store import ObjectStore

logger = logging.getLogger(__name__)

_KEPT_SECONDS = 30 * 24 * 3600


class Download:
    """The constructor lists the URL, and fetches nothing."""

    def __init__(self, url: str, cache_dir: Path | None) -> None:
        self.store = ObjectStore(url)
        self._listing = self.store.list()
        self._cache_dir = (cache_dir or users_cache_folder()).expanduser().absolute()
        key = hashlib.sha256(urls.unsigned(url).encode(errors="surrogatepass")).hexdigest()[:32]
        self._home = self._cache_dir / "downloads" / key
        self._generation: str | None = None  # once the copy is complete
        self._has_changed = False
        self.folder = self._home / "files"
        self.path = self.folder / self.store.name
        self.is_folder = self.store.name not in self._listing.files

    def complete(self, progress: Progress | None) -> None:
        """Bring the copy up to date, once. `progress` may raise to cancel.

        A later call raises InputError if another server has changed the copy since.
        """
        if self._generation is None:
            try:
                with self._locked(progress):
                    _remove_unused(self._home.parent)
                    self._update(progress)
                    self._generation = self._read_generation()
            except OSError as error:
                raise InputError(
                    f"{self.store.label}: cannot keep its copy in {self._cache_dir}: {error.strerror}. "
                    "Name another folder with --cache-dir."
                ) from None
        elif self._read_generation() != self._generation:
            raise InputError(f"{self.store.label}: it changed while it was loading. Start again when it is complete.")

    @contextmanager
    def _locked(self, progress: Progress | None) -> Iterator[None]:
        for folder in (self._cache_dir, self._home):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with (self._home / "lock").open("w") as lock:
            if not _try_lock(lock):
                logger.info("Waiting for the server that is downloading %s", self.store.label)
                while not _try_lock(lock):
                    if progress:
                        progress(self.store.label, 0, _size(self._listing.files))
                    time.sleep(REPORT_SECONDS)
            try:
                os.utime(lock.fileno())
                shutil.rmtree(self._home / "partial", ignore_errors=True)  # of a server that was killed
                for name in ("files", "partial"):
                    (self._home / name).mkdir(exist_ok=True)
                yield
            finally:
                shutil.rmtree(self._home / "partial", ignore_errors=True)
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough once this process has forked

    def _update(self, progress: Progress | None) -> None:
        files, record = self._listing.files, self._read_record()
        missing = {
            name: file for name, file in files.items() if name not in record or record[name] != self._state(name)
        }
        self._match_folders()
        if not missing:
            return
        self._write_record({name: record[name] for name in files.keys() - missing})
        self._fetch(missing, progress)
        # A file that is fetched in pieces, or after others, may be of a later version than the listed one.
        now = self.store.list().files
        if changed := {name for name in files.keys() | now if _version(files.get(name)) != _version(now.get(name))}:
            self._write_record({name: state for name, state in self._read_record().items() if name not in changed})
            raise InputError(
                f"{self.store.label}: {min(changed)!r} changed while it was downloading. "
                "Start again when it is complete."
            )

    def _fetch(self, files: Mapping[str, RemoteFile], progress: Progress | None) -> None:
        total, free = _size(files), shutil.disk_usage(self.folder).free
        if total > free:
            raise InputError(
                f"{self.store.label}: its copy needs {format_bytes(total)}, but {self._cache_dir} has "
                f"{format_bytes(free)} free. Name another folder with --cache-dir."
            )

        def keep(name: str, partial: Path) -> None:
            path = f"{self.folder}/{name}"
            # An equal file stays, and with it the cache entry and any other server's load.
            if not (os.path.isfile(path) and filecmp.cmp(partial, path, shallow=False)):
                self._before_change()
                os.replace(partial, path)
            if files[name].version and files[name].is_settled:
                record.write(json.dumps([name, self._state(name)]) + "\n")

        def report(done: int) -> None:
            if progress:
                progress(self.store.label, done, max(total, done))

        # A line at a time, so that the next start goes on from here even after a kill.
        with (self._home / "record").open("a", buffering=1) as record:
            Fetcher(self.store, self._home / "partial", keep).run(files, report)

    def _match_folders(self) -> None:
        """Remove what is no longer listed, and make the folders that are."""
        wanted = {os.path.dirname(name) for name in self._listing.files} | self._listing.folders
        wanted |= {str(parent) for folder in wanted for parent in Path(folder).parents}
        for folder, subfolders, files in os.walk(self.folder, topdown=False):
            prefix = os.path.join(folder, "").removeprefix(f"{self.folder}/")
            for names, listed, remove in ((files, self._listing.files, os.unlink), (subfolders, wanted, os.rmdir)):
                for name in names:
                    if prefix + name not in listed:
                        self._before_change()
                        remove(f"{folder}/{name}")
        for folder in wanted:
            if not (self.folder / folder).is_dir():
                self._before_change()
                (self.folder / folder).mkdir(parents=True)

    def _state(self, name: str) -> list[Any]:
        """The local facts are there for a copy that was replaced, edited or removed since it was recorded."""
        try:
            status = os.stat(f"{self.folder}/{name}")
        except OSError:
            return []
        file = self._listing.files[name]
        return [file.version, file.size, status.st_size, status.st_mtime_ns]

    def _read_record(self) -> dict[str, Any]:
        record: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError), (self._home / "record").open() as lines:  # the last may be cut
            record.update(map(json.loads, lines))
        return record

    def _write_record(self, record: Mapping[str, Any]) -> None:
        (partial := self._home / "partial/record").write_text(
            "".join(f"{json.dumps(each)}\n" for each in record.items())
        )
        partial.replace(self._home / "record")

    def _before_change(self) -> None:
        if not self._has_changed:
            (self._home / "generation").write_text(secrets.token_hex(16))
            self._has_changed = True

    def _read_generation(self) -> str:
        with suppress(FileNotFoundError):
            return (self._home / "generation").read_text()
        return ""


def _size(files: Mapping[str, RemoteFile]) -> int:
    return sum(file.size or 0 for file in files.values())


def _version(file: RemoteFile | None) -> tuple[int | None, str] | None:
    return (file.size, file.version) if file else None


def _try_lock(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_unused(downloads: Path) -> None:
    """A copy's lock stays, since another server may have it open."""
    for path in downloads.glob("*/lock"):
        with suppress(OSError):
            if _is_unused(path) and (path.parent / "files").is_dir():
                with path.open("a") as lock:
                    if _try_lock(lock) and _is_unused(path):
                        for name in ("generation", "record"):
                            (path.parent / name).unlink(missing_ok=True)
                        for name in ("partial", "files"):
                            shutil.rmtree(path.parent / name, ignore_errors=True)


def _is_unused(lock: Path) -> bool:
    return lock.stat().st_mtime < time.time() - _KEPT_SECONDS
