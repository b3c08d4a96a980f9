"""How a server listens, whom it admits, what it shows, and which part of its datasets it holds."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from batchwell.protocol.errors import InputError

_MOST_PARTS = 2**32 - 1  # the proto's limit


@dataclass(frozen=True)
class PartNumber:
    """One of `count` consecutive parts, counted from 0."""

    index: int
    count: int

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @classmethod
    def parse(cls, value: object) -> Self:
        """From "I/N"."""
        found = re.fullmatch(r"\s*(-?[0-9]{1,18})\s*/\s*(-?[0-9]{1,18})\s*", value) if isinstance(value, str) else None
        if not found:
            raise InputError(
                f"--part: expected this server's part and the number of parts, such as '0/3', not {value!r}."
            )
        index, count = map(int, found.groups())
        if not 1 <= count <= _MOST_PARTS:
            raise InputError(
                f"--part: {index}/{count} needs a number of parts from 1 to {_MOST_PARTS:,} after its '/', as in 0/3."
            )
        if not 0 <= index < count:
            choices = f"0/{count} to {count - 1}/{count}" if count > 1 else "0/1"
            raise InputError(f"--part: there is no part {index}/{count}. Parts count from 0, so use {choices}.")
        return cls(index, count)


@dataclass(frozen=True)
class Settings:
    listen: str = "127.0.0.1:50051"
    socket_dir: Path | None = None  # None: a folder of this user's
    token: str | None = field(default=None, repr=False)
    insecure: bool = False  # allow an address beyond loopback with no token
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    metrics: str | None = None  # HOST:PORT for Prometheus
    part: PartNumber | None = None  # of each of its datasets, also of those added later
