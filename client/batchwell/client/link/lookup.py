"""Host names that stand for several servers, as that of a headless Service does in Kubernetes."""

import functools
import socket
from collections.abc import Sequence
from dataclasses import replace

from batchwell.client.link import background
from batchwell.client.link.endpoint import Endpoint
from batchwell.protocol.ownership import UNIX


def every_server(endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """One endpoint for each address that these names have now."""
    found = background.all_at_once([functools.partial(_servers_of, endpoint) for endpoint in endpoints])
    return list({server.address: server for servers in found for server in servers}.values())


def _servers_of(endpoint: Endpoint) -> list[Endpoint]:
    if endpoint.address.startswith(UNIX):
        return [endpoint]
    host, _, port = endpoint.address.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # the call to it will say why, unless a proxy knows the name
        return [endpoint]
    # One family, since a server with an address in each would count twice.
    ips = {address[0] for family, *_, address in found if family == socket.AF_INET}
    ips = ips or {f"[{address[0]}]" for *_, address in found}
    if len(ips) == 1:
        return [endpoint]
    tls = endpoint.tls and replace(endpoint.tls, host=host)
    return [replace(endpoint, address=f"{ip}:{port}", tls=tls) for ip in ips]
