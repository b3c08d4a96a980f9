"""Everything that listens, started and stopped together."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from batchwell.protocol import calls, limits
from batchwell.server.control.connection import socket_beside
from batchwell.server.control.messages import new_socket
from batchwell.server.serving import listening
from batchwell.server.serving.catalog import Catalog, Served
from batchwell.server.serving.control import ControlService
from batchwell.server.serving.dispatch import handler_for
from batchwell.server.serving.gatherers import Gatherers
from batchwell.server.serving.handover import Handover
from batchwell.server.serving.service import Service
from batchwell.server.settings import Settings

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 2
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or two servers would share a port and split its trainers
    # Trainers ping to notice a frozen server.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # We ping to free the streams of trainers whose machines vanished.
    ("grpc.keepalive_time_ms", 120_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC would start to cancel calls at random once 1,000 wait for the event loop.
    ("grpc.server.max_pending_requests", limits.WAITING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", limits.WAITING_CALLS),
)


class PrivateSockets(NamedTuple):
    """Where a user's own server listens, in place of a port that every user could reach."""

    address: str
    grpc_path: Path  # the same socket, by a path that is short enough to bind
    control: socket.socket  # listening already


@dataclass(frozen=True)
class Host:
    """A listening server."""

    address: str
    loop: asyncio.AbstractEventLoop
    control: ControlService
    _service: Service
    _health: health.aio.HealthServicer

    async def publish(self, datasets: Sequence[Served]) -> None:
        for dataset in datasets:
            self._service.keeper.add(dataset)
        self._service.catalog.loading = False
        await self.set_health(health_pb2.HealthCheckResponse.SERVING)

    def is_in_use(self) -> bool:
        """Whether a trainer has data mapped, or has lately read by the wire. Safe on any thread."""
        return self._service.handover.attached > 0 or self._service.activity.has_wire_trainers()

    async def set_health(self, status: int) -> None:
        for name in ("", calls.SERVICE):
            await self._health.set(name, status)


@contextlib.asynccontextmanager
async def hosting(settings: Settings, private: PrivateSockets | None = None) -> AsyncIterator[Host]:
    """Listen, and answer that the server is loading until its datasets are published."""
    if not private:
        address = listening.free_address(settings.listen, "--listen")
        listening.check_access(address, settings)
    credentials = listening.tls_credentials(settings)

    async with contextlib.AsyncExitStack() as stack:
        gatherers = stack.enter_context(contextlib.closing(Gatherers()))
        catalog = Catalog(by_content=bool(private), part=settings.part)
        service = Service(Handover(settings.socket_dir), gatherers, catalog)
        control = ControlService(service.catalog, service.keeper)
        await stack.enter_async_context(service.handover.listening())

        server = grpc.aio.server(handlers=[handler_for(service, settings.token)], options=_OPTIONS)
        health_service = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        reflection.enable_server_reflection((calls.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        if private:
            server.add_insecure_port(f"unix:{private.grpc_path}")
            service.catalog.loading = False  # callers are already waiting to add to it
            control.on_empty = lambda: control.end_server("it holds nothing")
        else:
            address = address._replace(port=_add_port(server, address, credentials, settings))

        where = private.address if private else str(address)
        host = Host(where, asyncio.get_running_loop(), control, service, health_service)
        await host.set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        if settings.metrics:
            from batchwell.server.serving.metrics import exporting

            where = await stack.enter_async_context(exporting(service, settings.metrics))
            logger.info("Metrics are at http://%s/metrics", where, extra={"metrics": where})
        await server.start()
        stack.push_async_callback(server.stop, _GRACE_SECONDS)
        if credentials:
            await stack.enter_async_context(_local_health(health_service, address.port))
        if listener := private.control if private else _control_socket(address):
            await stack.enter_async_context(control.accepting(listener))
        stack.push_async_callback(health_service.enter_graceful_shutdown)
        yield host


def _add_port(
    server: grpc.aio.Server, address: listening.Address, credentials: grpc.ServerCredentials | None, settings: Settings
) -> int:
    try:
        if credentials:
            return server.add_secure_port(str(address), credentials)
        return server.add_insecure_port(str(address))
    except RuntimeError:  # another process took the port after the check
        raise listening.port_in_use(settings.listen, "--listen") from None


def _control_socket(address: listening.Address) -> socket.socket | None:
    listener = new_socket()
    try:
        listener.bind(socket_beside(*address))
    except OSError as error:
        logger.warning("There is no control socket (%s), so `add`, `remove` and `stop` will not work", error.strerror)
        listener.close()
        return None
    listener.listen(socket.SOMAXCONN)
    return listener


@contextlib.asynccontextmanager
async def _local_health(health_service: health.aio.HealthServicer, port: int) -> AsyncIterator[None]:
    """Also answer health checks without TLS, on a socket that only this host can reach."""
    server = grpc.aio.server()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    try:
        server.add_insecure_port(calls.health_socket(port))
    except RuntimeError:
        logger.warning("Another process has %s, so give health checks the TLS settings", calls.health_socket(port))
    await server.start()
    try:
        yield
    finally:
        await server.stop(None)
