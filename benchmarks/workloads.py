"""The three workloads, the loop that a researcher would write for them, and the check of what a loader delivers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    batch_size: int
    fields: dict[str, tuple[tuple[int, ...], str]]  # the shape and type of a sample

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.fields)

    @property
    def row_bytes(self) -> int:
        return sum(int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in self.fields.values())

    def arrays(self) -> dict[str, np.ndarray]:
        """Random values, except that the last field's first element is the row's number."""
        generator = np.random.default_rng(0)
        arrays = {
            name: generator.integers(256, size=(self.rows, *shape), dtype=np.uint8).astype(dtype)
            for name, (shape, dtype) in self.fields.items()
        }
        arrays[self.names[-1]].reshape(self.rows, -1)[:, 0] = np.arange(self.rows)
        return arrays


TABULAR = Workload("tabular", 1_000_000, 1024, {"x": ((64,), "float32"), "y": ((), "int64")})
SMALL_IMAGES = Workload("small images", 50_000, 256, {"x": ((3, 32, 32), "uint8"), "y": ((), "int64")})
PANSHARPENING = Workload(
    "pansharpening",
    2000,
    32,
    {
        "ms": ((8, 16, 16), "float32"),
        "lms": ((8, 64, 64), "float32"),
        "pan": ((1, 64, 64), "float32"),
        "gt": ((8, 64, 64), "float32"),
    },
)
WORKLOADS = (TABULAR, SMALL_IMAGES, PANSHARPENING)


def as_tensors(arrays: dict[str, np.ndarray]) -> list[torch.Tensor]:
    return [torch.from_numpy(array) for array in arrays.values()]


@dataclass(frozen=True)
class BareLoop:
    tensors: Sequence[torch.Tensor]
    batch_size: int

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for rows in torch.randperm(len(self.tensors[0])).split(self.batch_size):
            yield [tensor.index_select(0, rows) for tensor in self.tensors]


def check_epoch(name: str, loader: Iterable[Sequence[torch.Tensor]], tensors: Sequence[torch.Tensor]) -> None:
    """Fail unless an epoch is a shuffle of all the rows, with every value right. It is the warm-up too."""
    seen = []
    for batch in loader:
        rows = batch[-1].reshape(len(batch[-1]), -1)[:, 0].long().cpu()
        for found, tensor in zip(batch, tensors, strict=True):
            assert torch.equal(found.cpu(), tensor.index_select(0, rows)), f"{name} delivered wrong values"
        seen.append(rows.clone())
    order, every_row = torch.cat(seen), torch.arange(len(tensors[0]))
    assert torch.equal(order.sort().values, every_row), f"{name} lost or repeated rows"
    assert not torch.equal(order, every_row), f"{name} did not shuffle"
