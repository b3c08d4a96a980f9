"""One served dataset and the servers that hold it: which to use, by which transport, and what to do when it is lost."""

import logging
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from batchwell.client.link.answers import ask_all
from batchwell.client.link.channels import Interrupted
from batchwell.client.link.endpoint import Endpoint
from batchwell.client.link.outage import FIRST_CONTACT_SECONDS, Outage
from batchwell.client.link.parts import Parts
from batchwell.client.link.replicas import Replicas
from batchwell.client.link.routes import Route, best_route
from batchwell.protocol.errors import BatchwellError
from batchwell.protocol.names import Names

logger = logging.getLogger("batchwell.client")

T = TypeVar("T")

TRANSPORTS = ("auto", "shared", "wire")

# How long a trainer that failed over to the wire stays there before it looks for a server that it can map.
_FALLBACK_SECONDS = 10
_MIN_ANSWER_SECONDS = 1  # a server gets this long to answer, however short the timeout


class Remote:
    """A dataset on one server, on replicas or in parts. It pickles as its addresses and the dataset's description."""

    def __init__(self, endpoints: Sequence[Endpoint], name: str | None, transport: str, timeout: float | None) -> None:
        self.transport = transport
        self.timeout = timeout
        self._routes: dict[tuple[bytes | None, bool], Route] = {}
        self._names: Names | None = None
        self._has_warned = False
        self._is_waiting = False  # whether the log has reported an outage and not yet its end
        outage = Outage(timeout, first_contact=True)
        seconds = min(max(outage.seconds, _MIN_ANSWER_SECONDS), FIRST_CONTACT_SECONDS)
        self._servers = self.retry(lambda: self._find_servers(endpoints, name, seconds), outage)
        self.description = self._servers.description

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_routes": {}, "_names": None}

    def names(self) -> Names:
        """The samples' names, fetched at the first call.

        Raises:
            ValueError: The samples have no names, or the server's release cannot give them.
            DatasetChanged: No server has the names that the first one described.
        """
        if self._names is None:
            self._names = self.retry(self._servers.fetch_names)
        return self._names

    def retry(self, attempt: Callable[[], T], outage: Outage | None = None) -> T:
        """Repeat an attempt until a server answers it, or the timeout passes."""
        return (outage or Outage(self.timeout)).retry(attempt, self.recover)

    def recover(self, cause: Interrupted, outage: Outage) -> None:
        """Forget the routes to the lost server, and pause before the next attempt."""
        self.forget_routes()
        self._is_waiting |= outage.wait(cause)

    def forget_routes(self) -> None:
        self._routes.clear()

    def route(self, gpu_uuid: bytes | None, *, quiet: bool = False) -> Route:
        """The best way to the data for a trainer on that GPU, or on the CPU. Raises Interrupted if there is none.

        With `quiet`, data that cannot be mapped comes by the wire with no warning, even under transport="shared".
        """
        key = gpu_uuid, quiet
        route = self._routes.get(key)
        if route is None or not route.is_current:
            was_fallback = route is not None and route.is_fallback
            # A mapping serves streams and `read` alike, even once its dataset has been removed from the server.
            other = self._routes.get((gpu_uuid, not quiet))
            is_mapped = other is not None and other.attachment is not None and other.is_current
            route = self._routes[key] = other if other and is_mapped else self._find_route(*key)
            if route.is_fallback and not was_fallback and not quiet:
                logger.warning("Batchwell goes on by the wire from %s: a server is down", route.endpoint.address)
            else:
                self._log_recovery(self._servers, route.endpoint)
            self._is_waiting = False
        return route

    def _log_recovery(self, servers: Replicas | Parts, endpoint: Endpoint) -> None:
        if self._is_waiting:
            self._is_waiting = False
            reached = "every part" if isinstance(servers, Parts) else endpoint.address
            logger.warning("Batchwell reached %s, and goes on", reached)

    def _find_servers(self, endpoints: Sequence[Endpoint], name: str | None, seconds: float) -> Replicas | Parts:
        answers = ask_all(endpoints, seconds, lambda _: True)
        served_name = answers[0].describe(name).name
        is_in_parts = any(answer.part(served_name) for answer in answers)
        servers = Parts(endpoints, served_name, seconds) if is_in_parts else Replicas(endpoints, answers, name)
        self._log_recovery(servers, answers[0].endpoint)
        return servers

    def _find_route(self, gpu_uuid: bytes | None, quiet: bool) -> Route:
        ready = self._servers.ready()
        if self.transport == "wire":
            return self._servers.whole_route([Route(replicas[0].endpoint) for replicas in ready.replicas])

        found = [best_route(replicas, self.description.name, gpu_uuid) for replicas in ready.replicas]
        routes, refusals = [route for route, _ in found], [refusal for _, some in found for refusal in some]
        if refusals and self.transport == "shared" and not quiet:
            causes = " ".join(refusal.cause for refusal in refusals)
            raise Interrupted(causes) if ready.is_any_down else BatchwellError(f"transport='shared': {causes}")
        nearby = [refusal for refusal in refusals if refusal.is_on_this_host]
        if ready.is_any_down:  # it may be one that we can map
            expires = time.monotonic() + _FALLBACK_SECONDS
            routes = [route if route.attachment else replace(route, expires=expires) for route in routes]
        elif nearby and not (quiet or self._has_warned or any(route.attachment for route in routes)):
            self._has_warned = True
            warnings.warn(f"{nearby[0].cause} Using the slower wire; transport='wire' silences this.", stacklevel=1)
        return self._servers.whole_route(routes)
