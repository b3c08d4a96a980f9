"""The headers of all of a field's files, which planning needs before any is stored."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.images.pixels import Header, PixelType
from batchwell.server.formats.buffers import every_row
from batchwell.server.formats.images import headers
from batchwell.server.formats.images.files import File, ImageFiles
from batchwell.server.formats.process_pool import ProcessPool, WorkerDied
from batchwell.server.parallel import CORES, in_parallel

_FILES_A_JOB = 512


@dataclass(frozen=True)
class Survey:
    files: ImageFiles
    numbers: NDArray[np.int64]  # for each row: the file's length, its height and width, and its index in `headers`
    headers: Sequence[Header]  # the distinct ones, without their sizes
    failures: dict[int, str]  # why each bad row is so. It has no size or header.

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.numbers[:, 0]

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.numbers[:, 1:3]

    def header(self, row: int) -> Header:
        _, height, width, index = self.numbers[row].tolist()
        header: Header = self.headers[index]
        return header._replace(height=height, width=width)

    def distinct(self) -> dict[int, int]:
        """The first row with each kind of header, and how many have it, in the order of the rows."""
        _, rows, counts = np.unique(self.numbers[:, 3], return_index=True, return_counts=True)
        return dict(sorted(zip(rows.tolist(), counts.tolist(), strict=True)))

    def remarks(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for row, count in self.distinct().items():
            header = self.header(row)
            found.update(dict.fromkeys(header.remarks + ("palette",) * header.has_palette, count))
        return found

    def take(self, rows: Sequence[int], files: ImageFiles) -> "Survey":
        """For `files`, which are those of these sound rows."""
        return Survey(files, self.numbers[np.asarray(rows)], self.headers, {})


def survey(files: ImageFiles) -> Survey:
    rows: list[int] = []

    def contents() -> Iterator[File]:
        for row, file in files.stream(every_row):
            rows.append(row)
            yield file

    answers = _examine_paths(files.paths) if files.paths else [headers.examine(contents())]
    order = np.array(rows) if rows else np.arange(files.rows)
    numbers = np.zeros((files.rows, 4), np.int64)
    indices: dict[Header, int] = {}
    failures: dict[int, str] = {}
    start = 0
    for flat, distinct, causes in answers:
        block = np.array(flat, np.int64).reshape(-1, 4)
        if distinct:
            block[:, 3] = np.take([indices.setdefault(_header(each), len(indices)) for each in distinct], block[:, 3])
        numbers[order[start : start + len(block)]] = block
        failures |= {int(order[start + index]): cause for index, cause in causes}
        start += len(block)
    return Survey(files, numbers, list(indices), failures)


def _examine_paths(paths: Sequence[str]) -> list[Any]:
    """Threads alone would only pass the GIL back and forth, so workers take over once they have started."""
    starts = range(0, len(paths), _FILES_A_JOB)
    answers: dict[int, Any] = {}

    def run(start: int) -> None:
        some = paths[start : start + _FILES_A_JOB]
        with pool.ready_worker(CORES if CORES > 1 else 0) as worker, contextlib.suppress(WorkerDied):
            if worker:
                answers[start] = worker.call(some)
        if start not in answers:
            answers[start] = headers.examine(some)

    with contextlib.closing(ProcessPool(headers.__file__, 1, flags=("-S",))) as pool:
        in_parallel(run, starts)
    return [answers[start] for start in starts]


def _header(fields: Sequence[Any]) -> Header:
    """A worker's answer has lists in place of tuples."""
    header = Header(*fields)
    return header._replace(type=PixelType(*header.type), remarks=tuple(header.remarks))
