"""The one table of element types. Values are little-endian wherever they lie or travel."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class DType:
    name: str  # as torch spells it, and as it goes over the wire
    delivered: str  # what a trainer gets unless it asks for another type
    carrier: np.dtype[Any]  # the NumPy type that holds its bits

    @property
    def itemsize(self) -> int:
        return self.carrier.itemsize

    @property
    def is_floating(self) -> bool:
        return "float" in self.name

    @property
    def is_integer(self) -> bool:
        return "int" in self.name


def _entry(name: str, *, delivered: str | None = None, carrier: str | None = None) -> DType:
    return DType(name, delivered or name, np.dtype(carrier or name))


DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        _entry("bool"),
        _entry("int8"),
        _entry("int16"),
        _entry("int32"),
        _entry("int64"),
        _entry("uint8"),
        # Few torch operators take the wider unsigned types, and models are float32.
        _entry("uint16", delivered="int32"),
        _entry("uint32", delivered="int64"),
        _entry("uint64", delivered="int64"),
        _entry("float16"),
        _entry("bfloat16", carrier="uint16"),
        _entry("float32"),
        _entry("float64", delivered="float32"),
        _entry("complex64"),
        _entry("complex128", delivered="complex64"),
    )
}
