"""How a server listens, whom it admits and what it shows."""

from dataclasses import dataclass, field
from pathlib import Path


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
