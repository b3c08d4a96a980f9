"""Servers that each hold the whole of a dataset."""

from collections.abc import Sequence
from typing import NamedTuple

from batchwell.client.link.answers import Answer, ask_all
from batchwell.client.link.endpoint import Endpoint
from batchwell.client.link.names import fetch_names
from batchwell.client.link.outage import FIRST_CONTACT_SECONDS
from batchwell.client.link.routes import Route
from batchwell.protocol.errors import DatasetChanged
from batchwell.protocol.names import Names


class Ready(NamedTuple):
    """The servers that have a dataset now."""

    replicas: list[list[Answer]]  # one or more for each part
    is_any_down: bool


class Replicas:
    """Raises DatasetChanged if the servers that answered hold different data."""

    def __init__(self, endpoints: Sequence[Endpoint], answers: Sequence[Answer], name: str | None) -> None:
        self._endpoints = tuple(endpoints)
        self.description = answers[0].describe(name)
        for answer in answers[1:]:
            if difference := answer.difference(self.description):
                raise DatasetChanged(f"The servers are not replicas of {answers[0].endpoint.address}: {difference}")

    def ready(self) -> Ready:
        """Raises Interrupted if no server answers, and DatasetChanged if none has the data any more."""
        ours = self.description
        answers = ask_all(self._endpoints, FIRST_CONTACT_SECONDS, lambda answer: not answer.difference(ours))
        replicas = [answer for answer in answers if not answer.difference(ours)]
        if not replicas:
            raise DatasetChanged(f"{answers[0].difference(ours)} Serve the same data again, or connect anew.")
        return Ready([replicas], len(answers) < len(self._endpoints))

    def whole_route(self, routes: Sequence[Route]) -> Route:
        return routes[0]

    def fetch_names(self) -> Names:
        return fetch_names(self._endpoints, self.description)
