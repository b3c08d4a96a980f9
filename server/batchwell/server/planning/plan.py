"""What planning hands to storage: a spec finds a dataset in the cache, and its plan says what it will hold."""

import itertools
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from batchwell.protocol.names import Names
from batchwell.protocol.schema import Schema
from batchwell.server.formats.interface import Contents
from batchwell.server.planning.columns import Diagnostics, Shard
from batchwell.server.planning.fields import Field
from batchwell.server.progress import Progress
from batchwell.server.settings import PartNumber
from batchwell.server.sources.options import ReadOptions

_MOST_MESSAGES_FROM_FILES = 20


@dataclass(frozen=True)
class Plan:
    """A dataset whose values have not been read yet. `storage.loading.load` reads them."""

    name: str
    schema: Schema
    fields: tuple[Field, ...]  # for each field of the schema: which arrays of which shards, and their conversion
    shards: tuple[Shard, ...]
    left_out: Mapping[str, str] = field(default_factory=dict)  # array -> the reason, and how to select it
    notes: list[str] = field(default_factory=list)  # for the start-up table
    warnings: list[str] = field(default_factory=list)  # likewise, for what is probably a mistake
    files: tuple[Path | str, ...] = ()  # every file whose bytes reach the dataset, linked ones included
    names: Names = field(default_factory=Names)  # of the samples, where each is a file
    structure: str = ""  # of the samples, for a map-style dataset
    options: ReadOptions = field(default_factory=ReadOptions)  # that it was made with


class Identity(NamedTuple):
    """Text that stands for an object where paths stand for files."""

    origin: str  # which dataset it is. A cache keeps one entry for each.
    version: str  # and what it holds now, apart from its `Contents.files`


class ObjectSource(ABC):
    """A value whose arrays are known only once all of it has been read, as those of a map-style dataset are."""

    @abstractmethod
    def identity(self) -> Identity | None:
        """None if no earlier copy may stand for it."""

    @abstractmethod
    def contents(self, options: ReadOptions) -> Contents:
        """The first call reads it."""


@dataclass(frozen=True)
class DatasetSpec:
    """A dataset that was asked for, before any file is opened: enough to find it in a cache."""

    name: str
    plan: Callable[[], Plan]  # reads metadata, and as little else as the format allows
    origin: str | None = None  # its sources as canonical text with absolute paths; None for arrays in memory
    options: str = ""  # its reading options as canonical text
    list_files: Callable[[], tuple[str, ...]] = tuple  # what the sources name now, globs and folders expanded
    # Fetches its URLs with a progress callback. `plan` and `list_files` would do so without one.
    download: Callable[[Progress | None], None] = lambda _: None
    part: PartNumber | None = None  # which rows of the plan are stored

    def for_part(self, part: PartNumber | None) -> "DatasetSpec":
        """A cache keeps one entry for each origin, so parts can share a folder, and 1/4 takes the place of 1/3."""
        if part is None:
            return self
        origin = self.origin and f"{self.origin} part {part.index}"
        return replace(self, origin=origin, options=f"{self.options} part {part}", part=part)


def reader_diagnostics(shards: Sequence[Shard]) -> Diagnostics:
    """The notes and warnings that the shards' readers have so far. Reading values can add more."""
    return Diagnostics(
        notes=list(_attributed({shard.label: shard.contents.notes for shard in shards})),
        warnings=list(_attributed({shard.label: shard.contents.warnings for shard in shards})),
    )


def _attributed(lines_by_file: Mapping[str, list[str]]) -> Iterator[str]:
    """Each line once. Among several files it says which, or one file's count would pass for the dataset's."""
    files_by_line = defaultdict(list)
    for file, lines in lines_by_file.items():
        for line in dict.fromkeys(lines):
            files_by_line[line].append(os.path.basename(file))
    for line, (file, *others) in itertools.islice(files_by_line.items(), _MOST_MESSAGES_FROM_FILES):
        more = f", and likewise {len(others):,} more" if others else ""
        yield line if len(lines_by_file) == 1 or file in line else f"In {file}{more}: {line}"
