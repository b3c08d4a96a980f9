"""What the readers of samples that vary in size share: finding their shape, and storing them end to end."""

from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.interface import Unservable
from batchwell.server.formats.tiles import tiles

Shape = tuple[int | None, ...]  # with None for each axis that varies

_BATCH_BYTES = 2 << 20


def shared_shape(shapes: Collection[tuple[int, ...]]) -> Shape | None:
    """The shape that covers all these samples, with at least one varying axis. None if their axes differ in number.

    An empty sample fits any shape, since `[]` is how people write "no boxes".
    """
    full = [shape for shape in shapes if 0 not in shape] or [max(shapes, key=len)]
    if len(set(map(len, full))) > 1 or not full[0]:
        return None
    shared = [sizes[0] if len(set(sizes)) == 1 and sizes[0] else None for sizes in zip(*full, strict=True)]
    if None not in shared:
        empty = (shape for shape in shapes if len(shape) == len(shared) and shape.count(0) == 1)
        shared[min((shape.index(0) for shape in empty), default=0)] = None
    return tuple(shared)


def sizes_of(shapes: Sequence[tuple[int, ...]], shared: Shape) -> NDArray[np.int64]:
    """Each sample's sizes along the varying axes of `shared`."""
    axes = [axis for axis, size in enumerate(shared) if size is None]

    def sizes(shape: tuple[int, ...]) -> list[int]:
        own = [shape[axis] for axis in axes] if len(shape) == len(shared) else [0] * len(axes)
        return own if 0 in own or 0 not in shape else [0] * len(axes)

    by_shape = {shape: sizes(shape) for shape in set(shapes)}
    return np.array([by_shape[shape] for shape in shapes], np.int64).reshape(len(shapes), len(axes))


def utf8(text: str | bytes, row: int) -> bytes:
    """Raises `Unservable` for what no trainer could decode."""
    try:
        return (text.decode() if isinstance(text, bytes) else text).encode()
    except UnicodeError as error:
        start = getattr(error, "start", 0)
        raise Unservable(
            f"its text in row {row:,} is not valid Unicode, near {text[max(start - 20, 0) : start + 5]!r}. "
            "Correct it, and save the text as UTF-8."
        ) from None


def put_values(output: OutputBuffer, start: int, values: NDArray[Any]) -> None:
    """Store a vector of any length."""
    for (part,) in tiles(values.shape, values.itemsize):
        output.put((slice(start + part.start, start + part.stop),), values[part])


class SampleWriter:
    """Stores consecutive samples. Small ones are joined first, since each store has a fixed cost."""

    def __init__(self, output: OutputBuffer, start: int) -> None:
        self._output, self._start = output, int(start)
        self._pending: list[NDArray[Any]] = []
        self._pending_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self._flush()

    def write(self, sample: NDArray[Any]) -> None:
        if self._pending_bytes + sample.nbytes > _BATCH_BYTES:
            self._flush()
        if sample.size:  # an empty one may be of any type
            self._pending.append(sample.ravel())
            self._pending_bytes += sample.nbytes

    def skip(self, count: int) -> None:
        """Pass values that are stored in some other way, or not wanted."""
        self._flush()
        self._start += count

    def _flush(self) -> None:
        if self._pending:
            values = np.concatenate(self._pending) if len(self._pending) > 1 else self._pending[0]
            put_values(self._output, self._start, values)
            self._start, self._pending, self._pending_bytes = self._start + len(values), [], 0
