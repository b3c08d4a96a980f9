"""A map-style dataset as a source: what identifies it, and reading all of it."""

import itertools
import json
import operator
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from batchwell.protocol.cgroups import usable_cores
from batchwell.protocol.errors import InputError, format_bytes
from batchwell.protocol.memory import free_memory
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.interface import Contents
from batchwell.server.mapstyle import data_files
from batchwell.server.mapstyle.columns import SpooledColumn
from batchwell.server.mapstyle.data_files import OpenedFiles
from batchwell.server.mapstyle.inventory import Inventory, take_inventory
from batchwell.server.mapstyle.reading import BadSample, Probe, SampleReader
from batchwell.server.mapstyle.recognition import is_map_style, refuse_lookalikes
from batchwell.server.mapstyle.spool import Spool, SpoolFull
from batchwell.server.mapstyle.structure import ListVaries, name_fields
from batchwell.server.mapstyle.workers import WorkerDied, run_tasks
from batchwell.server.planning.plan import DatasetSpec, Identity, ObjectSource
from batchwell.server.planning.specs import specs_from_values
from batchwell.server.progress import Progress
from batchwell.server.sources.options import ReadOptions

_PROBED_ROWS = 16
_MOST_DEFAULT_WORKERS = 32
_BYTES_PER_CHECK = 256 << 20  # of the free memory
_ENTRIES, _ENTRIES_PER_SAMPLE = 50_000, 20  # how far a folder is searched for a dataset's files


def specs_from_objects(
    datasets: Mapping[str, Any],
    options: ReadOptions,
    *,
    workers: int | None = None,
    frozen: bool = False,
    progress: Progress | None = None,
    device: str = "auto",
    cache_dir: Path | None = None,
    is_reused: bool = True,
    make_room: Callable[[int], bool] = lambda size: False,
) -> list[DatasetSpec]:
    """Like `specs_from_values`, and a value may also be a map-style dataset, which its spec's `plan` reads.

    `is_reused` says whether a held or cached copy may stand for such a dataset. If so, a few samples are read now.
    `make_room` tries to free that many bytes of host memory, before a dataset is refused as too large.
    """
    if workers is not None and (not isinstance(workers, int) or isinstance(workers, bool) or workers < 0):
        raise InputError(f"workers must be 0 or more, not {workers!r}.")
    folder = Path(cache_dir).expanduser().absolute() if cache_dir else None
    settings = _Settings(workers, bool(frozen), str(device).strip().lower() == "cpu", folder, is_reused, make_room)

    def source(name: str, value: Any) -> Any:
        refuse_lookalikes(value)
        if not is_map_style(value):
            return value
        return MapStyleSource(value, settings, partial(progress or (lambda *_: None), name))

    if isinstance(datasets, Mapping):
        datasets = {name: source(name, value) for name, value in datasets.items()}
    return specs_from_values(datasets, options, folder)


class _Settings(NamedTuple):
    workers: int | None
    is_frozen: bool
    needs_host_memory: bool
    cache_dir: Path | None
    is_reused: bool
    make_room: Callable[[int], bool]


class MapStyleSource(ObjectSource):
    def __init__(self, dataset: Any, settings: _Settings, report: Callable[[int, int], None]) -> None:
        """`report` gets the bytes that have been read, and an estimate of all."""
        self._dataset = dataset
        self._label = type(dataset).__name__
        self._settings = settings
        self._workers = settings.workers
        self._report = report
        self._length = self._checked_length()
        self._reader = SampleReader(dataset, self._length, is_frozen=settings.is_frozen)
        self._kinds: dict[str, str] = {}  # of the lists that have turned out to vary, by place
        self._contents: Contents | None = None

    def identity(self) -> Identity | None:
        """Other arguments make another dataset. Edited code, labels or files make a new version of the same."""
        if not self._settings.is_reused:
            return None
        probe, inventory = self._probe, self._inventory  # in this order, since samples may make the paths that it notes
        samples = [list(itertools.compress(digests, probe.stable_leaves)) for digests in probe.digests.values()]
        folder = os.getcwd() if probe.has_relative_paths or inventory.has_relative_paths else None
        origin = [self._label, self._length, inventory.settings, folder]
        version = [inventory.digest, samples, self._settings.is_frozen, repr(probe.structure.outline)]
        return Identity(json.dumps(origin), xxhash.xxh3_128_hexdigest(json.dumps(version).encode()))

    def contents(self, options: ReadOptions) -> Contents:
        with self._named_errors():
            probe = self._probe
            while self._contents is None:
                try:
                    self._contents = self._read(probe, options)
                except ListVaries as found:  # in a row that was not probed, so the read starts again
                    self._kinds.update([found.args])
                    probe = self._new_probe()
        return self._contents

    def _read(self, probe: Probe, options: ReadOptions) -> Contents:
        length, report = self._length, self._report
        names, structure = name_fields(probe.structure)
        columns = [SpooledColumn(*pair, length) for pair in zip(names, probe.structure.leaves(), strict=True)]
        for row, forms in probe.forms.items():
            for column, form in zip(columns, forms, strict=True):
                column.check(row, form)

        expected = int(probe.row_bytes * length)
        may_check_memory = self._settings.needs_host_memory and not options.dtype
        if may_check_memory and all(forms == probe.forms[0] for forms in probe.forms.values()):
            self._check_memory(expected)
        chunks = _chunks(length, first=probe.digests)
        workers = min(self._worker_count(probe), len(chunks))
        spool = Spool(max(workers, 1), expected, self._settings.cache_dir)
        opened = OpenedFiles()
        for path in self._inventory.files if self._settings.is_reused else ():
            opened.note_read(path)
        work = partial(self._reader.read, probe, spool, data_files.held_for_reading(or_updating=True))
        rows = done = 0
        try:
            report(0, expected)
            with closing(run_tasks(work, chunks, workers, lambda: report(done, expected))) as results:
                for chunk in results:
                    for column, own_forms, pieces in zip(columns, chunk.forms, chunk.pieces, strict=True):
                        column.add(chunk.rows, own_forms, pieces)
                    opened.update(chunk.files)
                    rows, done = rows + len(chunk.rows), done + chunk.nbytes
                    expected = _revised(expected, done, rows / length)
                    report(done, expected)
                    if may_check_memory and done % _BYTES_PER_CHECK < chunk.nbytes:
                        self._check_memory(done)
            if (now := self._checked_length()) != length:
                raise BadSample(f"its length went from {length:,} to {now:,} while it was read.")
            files = self._data_files(opened) if self._settings.is_reused else ()
        except BaseException:
            spool.close()  # a traceback can hold it for as long as a notebook lives
            raise
        arrays, readers = zip(*(column.arrays(spool) for column in columns), strict=True)
        reader_of = {name: read for own in readers for name, read in own.items()}

        def read(outputs: Mapping[str, OutputBuffer]) -> None:
            for name, output in outputs.items():
                reader_of[name](output)

        return Contents(arrays, read, files=files, structure=json.dumps(structure))

    def _data_files(self, opened: OpenedFiles) -> tuple[str, ...]:
        """Those that were seen to be read, and those that C code may have read unseen."""
        logs = opened.written | {path for _, path, flags in data_files.held_open() if flags & os.O_WRONLY}
        seen = opened.read.keys() - logs
        for path in seen:
            # One that came or went is taken for the dataset's own cache or temporary file, which C code wrote.
            if opened.read[path] and data_files.state(path) not in (0, opened.read[path]):
                raise BadSample(f"{path} changed while the samples were read. Load it again when it is complete.")
        inventory = self._inventory
        named = inventory.folders.union(inventory.listed_paths(seen))
        guessed = data_files.held_for_reading(or_updating=inventory.has_handles).union(
            opened.looked_for, data_files.native_files(named, _ENTRIES + _ENTRIES_PER_SAMPLE * inventory.most_samples)
        )
        return tuple(sorted(seen | (guessed - logs)))

    @cached_property
    def _inventory(self) -> Inventory:
        return take_inventory(self._dataset)

    @cached_property
    def _probe(self) -> Probe:
        with self._named_errors():
            return self._new_probe()

    def _new_probe(self) -> Probe:
        length = self._length
        rows = sorted({0, length - 1, *random.Random(length).sample(range(length), min(length, _PROBED_ROWS - 2))})
        while True:
            workers = 0 if self._workers == 0 else 1
            try:
                (probe,) = run_tasks(partial(self._reader.probe, self._kinds), [rows], workers, lambda: None)
                return probe
            except ListVaries as found:
                self._kinds.update([found.args])
            except BadSample as error:
                if not workers or "cuda" not in str(error).lower():
                    raise
                self._workers = 0  # a fork cannot use CUDA once its parent has

    def _worker_count(self, probe: Probe) -> int:
        if self._workers is not None:
            return self._workers
        # Each worker that starts CUDA takes hundreds of megabytes of the GPU.
        return 1 if probe.has_started_cuda else min(usable_cores(), _MOST_DEFAULT_WORKERS)

    def _checked_length(self) -> int:
        try:
            length = operator.index(len(self._dataset))
        except Exception as error:
            raise InputError(f"{self._label}: its __len__ raised {type(error).__name__}: {error}") from error
        if not length:
            raise InputError(f"{self._label} has a length of 0, so there is nothing to serve. Check its paths.")
        return length

    def _check_memory(self, size: int) -> None:
        if size > (free := free_memory()) and not self._settings.make_room(size - free):
            raise SpoolFull(
                f"it does not fit in memory: its samples take {format_bytes(size)} or more, and {format_bytes(free)} "
                "is free. Use device='disk', or return smaller samples, such as uint8 pixels."
            )

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (BadSample, SpoolFull, WorkerDied) as error:
            raise InputError(f"{self._label}: {error}") from None


def _chunks(length: int, first: Mapping[int, object]) -> list[range]:
    """Those with the probed rows come first, so that random samples are refused early."""
    size = max(1, min(length // 64, max(64, length // 16_384)))
    early = {row // size * size for row in first}
    starts = sorted(range(0, length, size), key=lambda start: start not in early)
    return [range(start, min(start + size, length)) for start in starts]


def _revised(expected: int, done: int, share: float) -> int:
    """The estimate of all bytes. It seldom moves, since a progress bar forgets its speed each time."""
    estimate = round(done / share)
    return expected if share < 1 and done < expected and 0.95 < estimate / expected < 1.05 else estimate
