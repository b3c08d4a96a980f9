"""Dates, times and durations, which are served as counts of their unit."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwell.server.readers.interface import Array

# By NumPy's abbreviations, which are also Arrow's.
UNITS = {
    "Y": "years",
    "M": "months",
    "W": "weeks",
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}


@dataclass(frozen=True)
class Times(Array):
    unit: str = ""  # as in "days since 1970"
    missing: list[int] = field(default_factory=list)  # reading adds the number of NaT in each block


def unit_of(dtype: np.dtype[Any]) -> str:
    code, steps = np.datetime_data(dtype)
    return f"steps of {steps} " * (steps > 1) + UNITS.get(code, code) + " since 1970" * (dtype.kind == "M")
