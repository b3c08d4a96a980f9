"""Servers that each hold one part of a dataset. They know nothing of each other, so the trainer puts them together."""

import functools
import os
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from batchwell.client.link import background
from batchwell.client.link.answers import Answer, Outcomes, ask_each
from batchwell.client.link.endpoint import Endpoint
from batchwell.client.link.lookup import every_server
from batchwell.client.link.names import fetch_names
from batchwell.client.link.outage import FIRST_CONTACT_SECONDS
from batchwell.client.link.replicas import Ready
from batchwell.client.link.routes import Route
from batchwell.client.link.whole import ServedPart, by_index, check_overlaps, whole_description
from batchwell.protocol.description import Description
from batchwell.protocol.errors import BatchwellError, DatasetChanged
from batchwell.protocol.names import Names

_MOST_LISTED = 8


class PartRoute(NamedTuple):
    description: Description
    route: Route


@dataclass(frozen=True)
class RouteToParts(Route):
    """`endpoint` is only where the trainer reports its progress."""

    parts: tuple[PartRoute, ...] = ()

    @property
    def transport(self) -> str:
        return "+".join(sorted({part.route.transport for part in self.parts}))

    @property
    def is_current(self) -> bool:
        return all(part.route.is_current for part in self.parts)


class Parts:
    """The constructor makes one attempt to find every part.

    Raises:
        Interrupted: A part is missing, and may yet come.
        BatchwellError: A part is missing because another is doubled.
        DatasetChanged: A server holds a part of something else.
    """

    def __init__(self, endpoints: Sequence[Endpoint], name: str, seconds: float) -> None:
        self._endpoints = tuple(endpoints)
        outcomes = self._ask(name, seconds, lambda answer, index: True)
        served = {answer.endpoint.address: answer.describe(name) for answer in outcomes.answers}
        if not any(description.part for description in served.values()):
            raise outcomes.interruption(f"no server has a part of {name!r} any more")
        replicas = by_index(served)
        count = next(iter(replicas.values()))[0].part.count
        if len(replicas) < count:
            # A name that stands for several servers may soon stand for more.
            is_list_final = all(answer.endpoint in self._endpoints for answer in outcomes.answers)
            raise _incomplete(name, count, replicas, outcomes, is_list_final)
        parts = [replicas[index][0] for index in range(count)]
        check_overlaps(parts)
        endpoint_at = {answer.endpoint.address: answer.endpoint for answer in outcomes.answers}
        digests = background.all_at_once(
            [functools.partial(endpoint_at[part.address].part_digests, part.description.ref) for part in parts]
        )
        self._parts = [part.description for part in parts]
        self.description = whole_description(self._parts, digests)

    def ready(self) -> Ready:
        """Raises Interrupted if a part has no server, and DatasetChanged if its servers now have other values."""
        name, count = self.description.name, len(self._parts)

        def is_ours(answer: Answer, index: int) -> bool:
            return index < count and not answer.difference(self._parts[index])

        outcomes = self._ask(name, FIRST_CONTACT_SECONDS, is_ours)
        claiming: list[list[Answer]] = [[] for _ in range(count)]
        for answer in outcomes.answers:
            if (part := answer.part(name)) and part.index < count:
                claiming[part.index].append(answer)
        replicas = [[each for each in answers if is_ours(each, index)] for index, answers in enumerate(claiming)]
        for ours, answers, found in zip(self._parts, claiming, replicas, strict=True):
            if answers and not found:
                difference = answers[0].difference(ours)
                raise DatasetChanged(f"For {ours.part}, {difference} Serve the same data again, or connect anew.")
        if not all(replicas):
            missing = _missing(name, count, [index for index in range(count) if replicas[index]])
            idle = [answer.endpoint.address for answer in outcomes.answers if not answer.part(name)]
            raise outcomes.interruption(missing, *(f"{address} has no part of it" for address in idle[:_MOST_LISTED]))
        return Ready(replicas, outcomes.is_any_down)

    def whole_route(self, routes: Sequence[Route]) -> Route:
        # A part on this host, or else any, so that no one server gets the reports of all trainers.
        trainer = hash((socket.gethostname(), os.getpid()))  # in containers, all have much the same pid
        reported_to = next((route for route in routes if route.attachment), routes[trainer % len(routes)])
        parts = tuple(map(PartRoute, self._parts, routes))
        return RouteToParts(reported_to.endpoint, expires=min(route.expires for route in routes), parts=parts)

    def fetch_names(self) -> Names:
        calls = [
            functools.partial(fetch_names, [answer.endpoint for answer in replicas], part)
            for part, replicas in zip(self._parts, self.ready().replicas, strict=True)
        ]
        return Names(b"".join(names.data for names in background.all_at_once(calls)))

    def _ask(self, name: str, seconds: float, is_acceptable: Callable[[Answer, int], bool]) -> Outcomes:
        """The names are looked up each time, since a restarted server may have another address."""
        found: set[int] = set()

        def is_last_part(answer: Answer) -> bool:
            if (part := answer.part(name)) and is_acceptable(answer, part.index):
                found.add(part.index)
                return len(found) >= part.count
            return False

        return ask_each(every_server(self._endpoints), seconds, is_last_part)


def _incomplete(
    name: str, count: int, replicas: Mapping[int, Sequence[ServedPart]], outcomes: Outcomes, is_list_final: bool
) -> Exception:
    cause = _missing(name, count, replicas)
    if doubled := next((each for each in replicas.values() if len(each) > 1), None):
        cause += f", and {doubled[0].part} is doubled, on {doubled[0].address} and {doubled[1].address}"
        if is_list_final and len(outcomes.answers) >= count and not outcomes.is_any_down:
            return BatchwellError(f"Cannot join the parts: {cause}. Give each server another I in --part I/{count}.")
    elif is_list_final and not outcomes.is_any_down:
        cause += ". Every server that was listed has answered, so list the others too"
    return outcomes.interruption(cause)


def _missing(name: str, count: int, found: Collection[int]) -> str:
    # Only so far, since a server may claim any count.
    missing = [index for index in range(min(count, len(found) + _MOST_LISTED)) if index not in found][:_MOST_LISTED]
    more = count - len(found) - len(missing)
    listed = ", ".join(f"{index}/{count}" for index in missing) + (f" and {more:,} more" if more else "")
    return f"{name!r} is missing {'parts' if len(missing) > 1 else 'part'} {listed}"
