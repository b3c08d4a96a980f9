"""The SOURCE syntax: `[DATASET[/FIELD]=]PATH[:ARRAYS]`, where PATH may be a glob or a URL."""

import difflib
import glob
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from batchwell.protocol.errors import InputError
from batchwell.server.sources import urls
from batchwell.server.sources.downloads import Download

_WILDCARD = re.compile(r"[*?\[]")
_BRACE_RANGE = re.compile(r"\{\d+\.\.\d+\}")  # as WebDataset names its shards
_EXTENSION = re.compile(r"(\.[A-Za-z][A-Za-z0-9]{0,10})?(\.gz)?$")


@dataclass(frozen=True)
class Location:
    """The `PATH[:ARRAYS]` of a SOURCE."""

    text: str  # the path as the user wrote it, or the URL without its secrets
    path: Path  # absolute; the file, the folder, or the folder where the glob starts
    pattern: str = ""  # the glob, below `path`
    selector: str = ""
    download: Download | None = None  # of a URL, whose copy `path` is

    def files(self) -> list[Path]:
        """What it names now, in natural order."""
        if self.download:
            self.download.complete(None)
        if not self.pattern:
            return [self.path] if os.path.lexists(self.path) else []
        names = glob.glob(self.pattern, root_dir=self.path, recursive=True)
        found = [self.path / name for name in sorted(names, key=natural_order)]
        return [path for path in found if not path.is_dir()] or found

    @property
    def default_name(self) -> str:
        if self.pattern:
            stem = _WILDCARD.split(self.pattern)[0].rstrip("-_. 0123456789")
            return stem or self.path.resolve().name or "data"
        if self.download.is_folder if self.download else self.path.is_dir():
            return Path(os.path.abspath(self.path)).name or "data"
        return _EXTENSION.sub("", self.path.name, count=1) or self.path.name

    def selecting(self, selector: str) -> str:
        """The SOURCE that picks these arrays from here, ready for a shell."""
        return shlex.quote(f"{self.text}:{selector}")


@dataclass(frozen=True)
class Source:
    dataset: str
    field: str  # "" unless it supplies one field, or one group of fields
    location: Location


def parse_source(text: str, cache_dir: Path | None = None) -> Source:
    """Paths may hold `=` and `:`, so the reading that names something on disk wins, the longest path first."""
    name, equals, rest = text.partition("=")
    readings = [("", text)]
    if equals and name and name[0] not in "/.~" and not urls.START.match(text):
        readings.append((name, rest))
    name, location = _first_that_exists(readings, cache_dir)
    dataset, field = (
        split_name(name) if name else (location.default_name.encode(errors="backslashreplace").decode(), "")
    )
    return Source(dataset, field, location)


def parse_location(text: str, cache_dir: Path | None = None) -> Location:
    return _first_that_exists([("", text)], cache_dir)[1]


def split_name(name: str) -> tuple[str, str]:
    """Split `DATASET[/FIELD]`."""
    if not isinstance(name, str) or not name.isprintable() or not all(map(str.strip, name.split("/"))):
        raise InputError(f"{name!r} is not a name. Write DATASET or DATASET/FIELD, as in mnist/x=images.npy")
    dataset, _, field = name.partition("/")
    return dataset, field


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _first_that_exists(readings: list[tuple[str, str]], cache_dir: Path | None) -> tuple[str, Location]:
    name, text = readings[-1]
    if urls.START.match(text):  # first, since a folder called "s3" would pass for its path
        return name, _url_location(text, cache_dir)
    candidates = [(name, location) for name, text in readings for location in _locations(text)]
    # A file that is really called "a[1].h5" comes before the glob.
    for name, location in sorted(candidates, key=lambda candidate: bool(candidate[1].pattern)):
        if location.files():
            return name, location
    whole = readings[0][1]
    if (shown := urls.label(whole)) != whole:  # a mistyped URL, whose query may have been split at a "="
        raise InputError(
            f"{shown}: this is neither a path nor a URL. Write [NAME=]URL[:ARRAYS], with no space before it."
        )
    raise InputError(_not_found(text, whole))


def _url_location(text: str, cache_dir: Path | None) -> Location:
    """As on disk, the longest reading that names something wins."""
    *longer, shortest = urls.possible_ends(text)

    def ending_at(end: int) -> Location:
        download = Download(text[:end], cache_dir)
        return Location(download.store.label, download.path, download.store.pattern, text[end + 1 :], download)

    for end in longer:
        with suppress(InputError):
            return ending_at(end)
    return ending_at(shortest)


def _locations(text: str) -> Iterator[Location]:
    if "\0" in text:
        return
    for end in [len(text), *reversed([colon.start() for colon in re.finditer(":", text)])]:
        written, selector = text[:end], text[end + 1 :]
        if not written:
            continue
        path = Path(os.path.expanduser(written)).absolute()
        yield Location(written, path, selector=selector)
        if _WILDCARD.search(written):
            # Folders that exist are taken literally, whatever characters they hold.
            root = next(folder for folder in path.parents if os.path.isdir(folder))
            yield Location(written, root, str(path.relative_to(root)), selector)


def _not_found(text: str, whole: str) -> str:
    if not text:
        return f"The source {whole!r} has no path. Write [NAME=]PATH[:ARRAYS], as in train=digits.h5:train"
    written = text.rpartition(":")[0] or text
    if _WILDCARD.search(written):
        return f"{whole}: no file matches {written!r}."
    if _BRACE_RANGE.search(written):
        pattern = _BRACE_RANGE.sub("*", written)
        return f"{whole}: a range in braces is not expanded. Give a glob, whose files are joined in order: {pattern!r}"
    folder, name = os.path.split(os.path.expanduser(written).rstrip("/"))
    try:
        nearest = difflib.get_close_matches(name, os.listdir(folder or "."), n=1)
    except PermissionError:
        return f"{whole}: this user may not look into {folder or '.'!r}."
    except (OSError, ValueError):
        nearest = []
    guess = f" Did you mean {os.path.join(folder, nearest[0])!r}?" if nearest else ""
    return f"{whole}: there is no such file or folder.{guess}"
