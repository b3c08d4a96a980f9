"""What a URL names: one file, or the files of a folder or a glob."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from batchwell.protocol.errors import InputError
from batchwell.server.sources import urls
from batchwell.server.sources.file_systems import Entry, RemoteFile, open_file_system

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf", "http": "http", "https": "http"}
_PARTNERS = {".bin": ".idx", ".idx": ".bin"}  # Megatron's two files


class RemoteListing(NamedTuple):
    """Paths are relative to the folder that holds the file, the folder or the glob."""

    files: dict[str, RemoteFile]
    folders: frozenset[str] = frozenset()  # an empty one still stands for a class


class ObjectStore:
    """The file, folder or glob at one URL."""

    def __init__(self, url: str) -> None:
        scheme, separator, rest = url.partition("://")
        url = scheme.lower() + separator + rest
        self.label = urls.label(url)
        self._check_password(url)
        with self.explaining():
            self.system = open_file_system(url)
            parts = self.system.path.rstrip("/").split("/")
            start = self._glob_start(parts)
        self._root = "/".join(parts[:start])
        self._is_folder = (self.label if self.system.query else url).endswith("/") or start <= self.system.host_parts
        last = parts[start - 1] if start else ""
        self.name = self._local_name((last.rpartition("@")[2] if start <= self.system.host_parts else last) or "data")
        self.pattern = "/".join(map(self._local_name, parts[start:]))

    def list(self) -> RemoteListing:
        """What the URL names now. Raises InputError if that is nothing."""
        with self.explaining():
            self.system.forget_listings()
            if not (self.pattern or self._is_folder) and (file := self.system.stat(self._root)):
                if file.size == 0:  # some tools mark a folder with an empty object of its name
                    with suppress(OSError):
                        if (listing := self._walk()).files:
                            return listing
                return RemoteListing({self.name: file, **self._partner()})
            listing = self._walk()
        if not listing.files:
            raise InputError(f"{self.label}: no file {'matches it' if self.pattern else 'is there'}.")
        return listing

    @contextmanager
    def explaining(self, path: str = "") -> Iterator[None]:
        """Turn a library's error into ours. It may quote a signed URL, so it is never chained."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            where = urls.label(self.system.url(path)) if path else self.label
            raise InputError(f"{where}: {urls.redacted(_explain(error, self.label))}") from None

    def _check_password(self, url: str) -> None:
        if re.match(r"(s3a?|gc?s|hf)://[^/]*:.*@", url):
            raise InputError(f"{self.label}: this store takes no keys in its URL. Give them in its usual settings.")
        if urls.UNESCAPED_PASSWORD.search(url):
            raise InputError(f"{self.label}: in a URL's password, write / as %2F, ? as %3F and # as %23.")

    def _glob_start(self, parts: Sequence[str]) -> int:
        """As on disk, what is really called "a[1].h5" comes before the glob."""
        for index in range(self.system.host_parts, len(parts)):
            if "*" in parts[index] or (re.search(r"[?\[]", parts[index]) and not self._exists(parts[: index + 1])):
                return index
        return len(parts)

    def _exists(self, parts: Sequence[str]) -> bool:
        with suppress(FileNotFoundError, PermissionError):
            self.system.stat("/".join(parts))
            return True
        return False

    def _partner(self) -> dict[str, RemoteFile]:
        is_one_version = self.system.query and not urls.is_http(self.label)
        if (suffix := _PARTNERS.get(self.name[-4:])) and not is_one_version:
            # S3 refuses a missing key to those who may not list, and a signature holds for one file.
            with suppress(FileNotFoundError, PermissionError):
                if file := self.system.stat(self._root[:-4] + suffix):
                    return {self.name[:-4] + suffix: file}
        return {}

    def _walk(self) -> RemoteListing:
        """fsspec's own walk and glob leave out a folder that fails to list, and a class would go missing."""
        pattern = self.pattern.split("/") if self.pattern else []
        files: dict[str, RemoteFile] = {}
        folders: set[str] = set()
        level = {"": self._root}
        with ThreadPoolExecutor(self.system.connections) as threads:
            while level:
                entries = [
                    (folder + "/".join(map(self._local_name, entry.parts)), entry)
                    for folder, listed in zip(level, threads.map(self._entries, level.values()), strict=True)
                    for entry in listed
                ]
                entries = [(name, entry) for name, entry in entries if _may_be_wanted(name, pattern)]
                unknown = list({entry.path for _, entry in entries if not entry.is_folder and not entry.file})
                found = dict(zip(unknown, threads.map(self._stat, unknown), strict=True))
                level = {}
                for name, entry in entries:
                    if file := entry.file or found.get(entry.path):
                        files[name] = file
                    elif name not in folders:
                        folders.add(name)
                        level[f"{name}/"] = entry.path
        names = {name for name in files if _matches(name.split("/"), pattern)}
        names |= set(map(_partner_name, names)) & set(files)
        if clash := min((name for name in names & folders if files[name].size), default=None):
            raise InputError(f"{self.label}: {clash!r} is both an object and a folder. Rename one of them.")
        return RemoteListing(
            {f"{self.name}/{name}": files[name] for name in sorted(names - folders)},
            frozenset(f"{self.name}/{name}" for name in folders),
        )

    def _entries(self, folder: str) -> Sequence[Entry]:
        if folder == self._root:
            return [*self.system.entries(folder)]
        with self.explaining(folder):
            return [*self.system.entries(folder)]

    def _stat(self, path: str) -> RemoteFile | None:
        with self.explaining(path):
            return self.system.stat(path)

    def _local_name(self, part: str) -> str:
        name = self.system.name(part)
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise InputError(f"{self.label}: a path there has the part {name!r}, which no file can have. Rename it.")
        return name


def _partner_name(name: str) -> str:
    return name[:-4] + _PARTNERS.get(name[-4:], name[-4:])


def _may_be_wanted(name: str, pattern: Sequence[str]) -> bool:
    return any(_matches(each.split("/"), pattern, or_leads_on=True) for each in {name, _partner_name(name)})


def _matches(parts: Sequence[str], pattern: Sequence[str], or_leads_on: bool = False) -> bool:
    """Whether a path is a match of the glob or lies in one, or with `or_leads_on`, may have one below it."""
    if not pattern or not parts:
        return not pattern or or_leads_on
    if pattern[0] == "**":
        return _matches(parts, pattern[1:], or_leads_on) or _matches(parts[1:], pattern, or_leads_on)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:], or_leads_on)


def _explain(error: BaseException, url: str) -> str:
    if isinstance(error, ImportError):
        scheme = url.rpartition("::")[2].partition("://")[0]
        fix = f"pip install 'batchwell[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else str(error)
        return f"reading {scheme}:// needs a package that is not installed: {fix}"
    if isinstance(error, FileNotFoundError):
        return "there is no such file or folder."
    if isinstance(error, PermissionError):
        why = str(error).rstrip(".")
        return f"the store refuses access ({why}). Check the credentials in its usual settings, or sign the URL again."
    if type(error).__name__ == "NoCredentialsError":
        return "no credentials were found. Set up AWS's, or for a public bucket set FSSPEC_S3_ANON=true."
    return f"it could not be read: {str(error).rstrip('.') or type(error).__name__}."
