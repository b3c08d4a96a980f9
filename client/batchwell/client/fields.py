"""The leaves of a template, and what a trainer can learn of a field."""

import enum
import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from batchwell.protocol.dtypes import DType


class _Row(enum.Enum):
    ROW = enum.auto()

    def __repr__(self) -> str:
        return "ROW"


ROW = _Row.ROW
"""A template's leaf for each sample's row number in the served dataset, as int64."""


@dataclass(frozen=True)
class Field:
    """A field, converted on the trainer's device in the order reshape, permute, cast, scale, normalise.

    `shape` and `permute` speak of one sample. `mean` and `std` are numbers, or one for each channel of a sample's
    first axis. Any of `scale`, `mean` and `std` implies float32. A decoded image that is cast to a floating type is
    in 0..1, unless `scale` says otherwise.
    """

    name: str
    dtype: torch.dtype | None = None
    _: KW_ONLY
    shape: Sequence[int] | None = None
    permute: Sequence[int] | None = None
    scale: float | None = None
    mean: float | Sequence[float] | torch.Tensor | None = None
    std: float | Sequence[float] | torch.Tensor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"A Field's name is a string, not {self.name!r}.")
        if self.dtype is not None and not isinstance(self.dtype, torch.dtype):
            raise TypeError(f"Field {self.name!r}: dtype must be a torch dtype like torch.float32, not {self.dtype!r}.")
        for name, normalise in (
            ("shape", _axes),
            ("permute", _axes),
            ("scale", float),
            ("mean", _numbers),
            ("std", _numbers),
        ):
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, None if value is None else normalise(value))
            except (TypeError, ValueError):
                raise TypeError(f"Field {self.name!r}: {name} cannot be {value!r}.") from None
        if self.is_scaled and self.dtype and not (self.dtype.is_floating_point or self.dtype.is_complex):
            raise ValueError(f"Field {self.name!r}: scale, mean and std need a floating dtype, not {self.dtype}.")
        for name in ("scale", "mean", "std"):
            values = () if getattr(self, name) is None else _numbers(getattr(self, name))
            if not all(map(math.isfinite, values)) or (name == "std" and 0 in values):
                raise ValueError(f"Field {self.name!r}: {name}={values} would make values infinite or NaN.")

    @property
    def is_scaled(self) -> bool:
        return not (self.scale is None and self.mean is None and self.std is None)


@dataclass(frozen=True)
class FieldInfo:
    shape: tuple[int, ...]  # of one sample
    dtype: torch.dtype  # as delivered by default
    classes: list[str] | None  # the name of each code


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _axes(value: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, [value] if isinstance(value, int) else value))


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(torch.as_tensor(value, dtype=torch.float64).flatten().tolist())
