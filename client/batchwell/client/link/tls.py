"""How a trainer checks a server's certificate, and shows its own."""

import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import grpc

PathText = str | os.PathLike[str]
TlsArgument = bool | PathText | Mapping[str, PathText] | None


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files, so that pickling a dataset never copies a key."""

    ca: Path | None = None  # None: the usual public authorities
    cert: Path | None = None
    key: Path | None = None
    host: str | None = None  # that the certificate must name, where the address is one of several that a name gave

    @classmethod
    def from_argument(cls, tls: TlsArgument) -> "Tls | None":
        if tls is None or isinstance(tls, bool):
            return cls() if tls else None
        paths = {"ca": tls} if isinstance(tls, str | os.PathLike) else tls
        if not isinstance(paths, Mapping) or set(paths) - {"ca"} not in (set(), {"cert", "key"}):
            raise ValueError(
                "tls must be True, the path of the authority's certificate, or for mutual TLS "
                "{'ca': PATH, 'cert': PATH, 'key': PATH}."
            )
        ca, cert, key = (Path(paths[name]).absolute() if name in paths else None for name in ("ca", "cert", "key"))
        files = cls(ca, cert, key)
        files._check()
        return files

    def credentials(self) -> grpc.ChannelCredentials:
        ca, key, cert = (path.read_bytes() if path else None for path in (self.ca, self.key, self.cert))
        return grpc.ssl_channel_credentials(ca, key, cert)

    def _check(self) -> None:
        """gRPC would report a bad file as a server that does not answer."""
        for path in filter(None, (self.ca, self.cert, self.key)):
            path.stat()
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.ca:
                trial.load_verify_locations(self.ca)
        except ssl.SSLError:
            raise ValueError(f"tls: {self.ca} holds no PEM certificate.") from None
        try:
            if self.cert:
                trial.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError:
            raise ValueError(f"tls: {self.cert} and {self.key} are not a PEM certificate and its key.") from None
