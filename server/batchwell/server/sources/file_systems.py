"""The few calls that we make of an fsspec file system, and what differs between S3, HTTP and the rest."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from batchwell.server.sources import urls

CONNECTIONS = 16

_CONTENT_KEYS = ("ETag", "etag", "VersionId", "generation", "blob_id", "xet_hash", "sha", "CRC")
_TIME_KEYS = ("LastModified", "mtime", "created")
_SILENT_SECONDS = 60
_CLOCK_SECONDS = 2


class RemoteFile(NamedTuple):
    path: str  # as its file system spells it
    size: int | None
    version: str  # "" if the store gives none
    # HTTP's times have whole seconds, so a file that was written just now can change again and keep its version.
    is_settled: bool = True


class Entry(NamedTuple):
    """Something in a folder. An index page tells nothing of a file, so then `file` is None."""

    parts: list[str]  # of its path below that folder
    path: str
    is_folder: bool
    file: RemoteFile | None = None


class FileSystem:
    """The store of one URL. Paths lack the URL's query, which goes with every request."""

    reads_ranges = False  # whether a large file may be fetched in pieces, with `read`
    host_parts = 0  # how many parts of a path come before any that may be a glob

    def __init__(self, url: str, query: str = "", **options: Any) -> None:
        import fsspec

        self._system, path = fsspec.core.url_to_fs(url + query, skip_instance_cache=True, **options)
        self.path: str = path.removesuffix(query)
        self.query = query
        # An archive's members may all have one fixed date.
        self._version_keys = _CONTENT_KEYS if "::" in url else _CONTENT_KEYS + _TIME_KEYS
        self._is_async = "::" not in url and self._system.async_impl
        # Others, such as FTP and tar, share one connection or file position, and threads would mix their files.
        is_thread_safe = "::" not in url and url.startswith(("hf://", "file://"))
        self.connections = CONNECTIONS if self._is_async or is_thread_safe else 1

    def url(self, path: str) -> str:
        return str(self._system.unstrip_protocol(path))

    def name(self, part: str) -> str:
        """What a part of a path is called on disk."""
        return part

    def forget_listings(self) -> None:
        self._system.dircache.clear()

    def stat(self, path: str) -> RemoteFile | None:
        """None for a folder."""
        info = self._system.info(path + self.query)
        return None if info["type"] == "directory" else self._file(path, info)

    def entries(self, folder: str) -> Iterator[Entry]:
        for info in self._system.ls(folder, detail=True):
            path, is_folder = info["name"], info["type"] == "directory"
            if name := path.removeprefix(folder).strip("/"):  # else it is the empty object that marks the folder
                yield Entry(name.split("/"), path.rstrip("/"), is_folder, None if is_folder else self._file(path, info))
            elif is_folder and isinstance(self, _S3):  # of keys with two slashes in a row
                yield Entry([""], path, True)

    async def read(self, path: str, start: int, end: int) -> bytes:
        content: bytes = await self._system._cat_file(path + self.query, start=start, end=end)
        return content

    async def download(self, path: str, destination: Path, advance: Callable[[int], None], threads: Executor) -> None:
        """`advance` is told of each number of bytes that arrives, on any thread."""
        from fsspec.callbacks import Callback

        callback = Callback()
        callback.relative_update = lambda inc=1: advance(inc)
        arguments = (path + self.query, str(destination))
        if self._is_async:  # fsspec's async methods are documented, though their names start with an underscore
            await self._system._get_file(*arguments, callback=callback)
        else:
            await asyncio.wrap_future(threads.submit(self._system.get_file, *arguments, callback=callback))

    def _file(self, path: str, info: Mapping[str, Any]) -> RemoteFile:
        return RemoteFile(
            path, info.get("size"), " ".join(str(info[key]) for key in self._version_keys if info.get(key))
        )


class _S3(FileSystem):
    reads_ranges = True

    def __init__(self, url: str, query: str) -> None:
        import fsspec

        settings = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        # When s3fs splits an object itself, it does not retry a cut connection.
        super().__init__(url, query, max_concurrency=1, config_kwargs={"max_pool_connections": CONNECTIONS} | settings)
        self._system.connect()
        # botocore's own parser of dates takes nearly half the time of a listing.
        self._system.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_s3_time)


class _Web(FileSystem):
    host_parts = 3  # the brackets of a host hold an IPv6 address

    def __init__(self, url: str) -> None:
        import aiohttp

        url, mark, query = url.partition("?")
        settings = {
            # aiohttp would end any download after five minutes.
            "timeout": aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS),
            "trust_env": True,
            "requote_redirect_url": False,  # a signature covers a URL as it is spelt
        }
        super().__init__(_quoted(url), _quoted(mark + query), client_kwargs=settings, encoded=bool(query))
        self.path, self._is_async, self.connections = _quoted(url), True, CONNECTIONS  # "::" may be in an address

    def name(self, part: str) -> str:
        return unquote(part, errors="surrogateescape")

    def stat(self, path: str) -> RemoteFile | None:
        with _as_os_errors():
            info = self._system.info(path + self.query)
        if info.get("mimetype") == "text/html" and urlsplit(info["url"]).path.endswith(f"/{path.rpartition('/')[2]}/"):
            return None  # it was redirected to its index page
        written = 0.0
        with suppress(KeyError, ValueError):
            written = parsedate_to_datetime(info["Last-Modified"]).timestamp()
        version = info.get("ETag") or info.get("Last-Modified", "")
        return RemoteFile(path, info.get("size"), version, abs(time.time() - written) > _CLOCK_SECONDS)

    def entries(self, folder: str) -> Iterator[Entry]:
        """fsspec's own reading of a page loses names that hold an apostrophe, or that start with "http"."""
        page = _Links()
        with _as_os_errors():
            page.feed(self._system.cat_file(f"{folder}/{self.query}").decode(errors="surrogateescape"))
        here = urlsplit(f"{folder}/")
        above = [self.name(part) for part in here.path.split("/")[:-1]]
        for target in page.targets:
            link = urlsplit(urljoin(f"{folder}/", _quoted(target)))
            parts = link.path.removesuffix("/").split("/")
            # A page also links to its parent, to other orders of itself and to other sites.
            is_below = link.hostname == here.hostname and list(map(self.name, parts[: len(above)])) == above
            if is_below and (below := parts[len(above) :]):
                yield Entry(below, "/".join([folder, *below]), link.path.endswith("/"))

    async def download(self, path: str, destination: Path, advance: Callable[[int], None], threads: Executor) -> None:
        with _as_os_errors():
            await super().download(path, destination, advance, threads)


def open_file_system(url: str) -> FileSystem:
    """`url` has its scheme in lower case."""
    if urls.is_http(url):
        return _Web(url)
    version = re.search(r"\?(versionId|generation)=[^/]*$", url)
    url, query = (url[: version.start()], version[0]) if version else (url, "")
    return (_S3 if url.startswith(("s3://", "s3a://")) else FileSystem)(url, query)


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def _s3_time(text: str) -> datetime:
    from botocore.utils import parse_timestamp  # type: ignore[import-untyped]

    try:
        return datetime.fromisoformat(text)
    except (TypeError, ValueError):  # a header's is not in ISO 8601
        parsed: datetime = parse_timestamp(text)
        return parsed


def _quoted(url: str) -> str:
    """Escape only what no URL may hold."""
    return quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", url), safe="!#$%&'()*+,/:;=?@[]~", errors="surrogateescape")


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """fsspec calls some failures of HTTP "not found", whatever they were."""
    try:
        yield
    except Exception as error:
        cause = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
        status = getattr(cause, "status", None)
        if status in (401, 403):
            raise PermissionError(f"HTTP status {status}") from None
        raise FileNotFoundError if status == 404 else cause from None
