"""The image files of one field, whether they lie in a folder or inside another file."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from batchwell.server.formats.buffers import RowFilter

# A file with one of these names is an image even if it does not look like one, so that a broken one is not
# passed over in silence. In a folder, any other file is an image if its bytes say so.
SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm", ".pbm")

File = str | bytes  # a path, or the content


class Run(NamedTuple):
    """The files of consecutive rows."""

    first: int
    files: list[File]

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + len(self.files))


@dataclass(frozen=True)
class ImageFiles:
    rows: int
    label: Callable[[int], str]  # what messages call a row's file
    stream: Callable[[RowFilter], Iterator[tuple[int, File]]]  # each wanted row's file, in the quickest order
    paths: Sequence[str] = ()  # if they are files of their own
    # They are a column of a table, whose other columns are served without them if one is bad. Unless an option gives
    # them one size, they do not become a field of fixed shape, which would change the fingerprint of those columns.
    is_column: bool = False

    @classmethod
    def at(cls, paths: Sequence[str]) -> "ImageFiles":
        def stream(wants: RowFilter) -> Iterator[tuple[int, File]]:
            return ((row, path) for row, path in enumerate(paths) if wants(row, row + 1))

        return cls(len(paths), paths.__getitem__, stream, paths)

    def open(self, row: int) -> IO[bytes]:
        """Inside another file, this may read all that comes before the row."""
        file = self.paths[row] if self.paths else next(self.stream(lambda start, stop: start <= row < stop))[1]
        return open(file, "rb") if isinstance(file, str) else io.BytesIO(file)

    def runs(self, wants: RowFilter, costs: Sequence[int], most_cost: int, most_files: int) -> Iterator[Run]:
        """The wanted files, in runs that keep within both limits or hold one file."""
        run, cost = Run(0, []), 0
        for row, file in self.stream(wants):
            count = len(run.files)
            if row != run.first + count or count == most_files or cost + costs[row] > most_cost:
                if count:
                    yield run
                run, cost = Run(row, []), 0
            run.files.append(file)
            cost += costs[row]
        if run.files:
            yield run
