"""Checks of the arguments that several calls take."""

import operator
from typing import Any


def checked_integer(name: str, value: Any, lowest: int, highest: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest}, but is {number}.")
    if number > highest:
        raise ValueError(f"{name} may be at most {highest:,}, but is {number:,}.")
    return number


def checked_seed(seed: Any) -> int:
    return checked_integer("seed", seed, 0, 2**64 - 1)
