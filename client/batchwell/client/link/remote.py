"""One served dataset and the servers that hold it: which to use, by which way, and what to do when it is lost."""

import functools
import logging
import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from batchwell.client.link import background
from batchwell.client.link.attachment import Attachment, CannotMap, attach
from batchwell.client.link.channels import Interrupted
from batchwell.client.link.endpoint import Endpoint, Loading
from batchwell.client.link.outage import FIRST_CONTACT_SECONDS, Outage
from batchwell.protocol.description import Description, Location, Placement
from batchwell.protocol.errors import BatchwellError, DatasetChanged, unknown_name
from batchwell.protocol.handles import host_id
from batchwell.v1 import batchwell_pb2 as pb

logger = logging.getLogger("batchwell.client")

T = TypeVar("T")

TRANSPORTS = ("auto", "shared", "wire")

# How long a trainer that failed over to the wire stays there before it looks for a server that it can map.
_DETOUR_SECONDS = 10


class Answer(NamedTuple):
    endpoint: Endpoint
    listing: pb.ListDatasetsResponse

    def dataset(self, name: str) -> pb.DatasetInfo | None:
        return next((info for info in self.listing.datasets if info.name == name), None)


@dataclass(frozen=True)
class Route:
    endpoint: Endpoint
    attachment: Attachment | None = None  # None: by the wire
    on_gpu: bool = False  # whether the attachment is of a GPU's copy
    expires: float = math.inf

    @property
    def is_current(self) -> bool:
        return time.monotonic() < self.expires and (self.attachment is None or self.attachment.is_live)


class Remote:
    """It pickles as its addresses and the dataset's description."""

    def __init__(self, endpoints: Sequence[Endpoint], name: str | None, transport: str, timeout: float | None) -> None:
        self.endpoints = tuple(endpoints)
        self.transport = transport
        self.timeout = timeout
        self._routes: dict[tuple[bytes | None, bool], Route] = {}
        self._has_warned = False
        outage = Outage(timeout, first_contact=True)
        answers = self.persist(lambda: self._ask_all(min(outage.seconds, FIRST_CONTACT_SECONDS)), outage)
        self.description = _choose(answers[0], name)
        for answer in answers[1:]:
            if difference := self._difference(answer):
                raise DatasetChanged(f"The servers are not replicas of {answers[0].endpoint.address}: {difference}")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_routes": {}}

    def persist(self, attempt: Callable[[], T], outage: Outage | None = None) -> T:
        """Repeat an attempt until a server answers it, or the timeout passes."""
        outage = outage or Outage(self.timeout)
        while True:
            try:
                return attempt()
            except Interrupted as cause:
                self.recover(cause, outage)

    def recover(self, cause: Interrupted, outage: Outage) -> None:
        """Let go of the lost server, and pause before the next attempt."""
        self._routes.clear()
        outage.wait(cause)

    def route(self, gpu_uuid: bytes | None, *, may_map: bool = True) -> Route:
        """The best way to the data for a trainer on that GPU, or on the CPU. Raises Interrupted if there is none."""
        key = gpu_uuid, may_map and self.transport != "wire"
        route = self._routes.get(key)
        if route is None or not route.is_current:
            route = self._routes[key] = self._find_route(*key)
        return route

    def _find_route(self, gpu_uuid: bytes | None, may_map: bool) -> Route:
        answers = self._ask_all(FIRST_CONTACT_SECONDS)
        replicas = [answer for answer in answers if not self._difference(answer)]
        if not replicas:
            raise DatasetChanged(f"{self._difference(answers[0])} Serve the same data again, or connect anew.")
        if not may_map:
            return Route(replicas[0].endpoint)

        refusals = []
        for answer in replicas:
            try:
                return self._map(answer, gpu_uuid)
            except CannotMap as refusal:
                refusals.append(
                    (answer, f"Cannot map {self.description.name!r} from {answer.endpoint.address}: {refusal}")
                )
        is_detour = len(answers) < len(self.endpoints)  # a server that is down may be one that we can map
        if self.transport == "shared":
            causes = " ".join(cause for _, cause in refusals)
            raise Interrupted(causes) if is_detour else BatchwellError(f"transport='shared': {causes}")
        if is_detour:
            logger.warning("Batchwell goes on by the wire from %s: a server is down", replicas[0].endpoint.address)
            return Route(replicas[0].endpoint, expires=time.monotonic() + _DETOUR_SECONDS)
        nearby = [(answer, cause) for answer, cause in refusals if _is_on_this_host(answer)]
        if nearby and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{nearby[0][1]} Using the slower wire; transport='wire' silences this.", stacklevel=1)
        return Route((nearby or refusals)[0][0].endpoint)

    def _map(self, answer: Answer, gpu_uuid: bytes | None) -> Route:
        if not _is_on_this_host(answer):
            raise CannotMap("the server is on another host.")
        description = _choose(answer, self.description.name)
        placement = _reachable_placement(description, gpu_uuid)
        try:
            attachment = attach(answer.endpoint, description, placement)
        except CannotMap:
            answer.endpoint.list_datasets()  # the socket also vanishes when the server stops
            raise
        return Route(answer.endpoint, attachment, placement.location is Location.GPU)

    def _ask_all(self, seconds: float) -> list[Answer]:
        """What each server that is ready holds, in the order of the addresses."""
        asks = (functools.partial(_ask, endpoint, max(seconds, 1)) for endpoint in self.endpoints)
        outcomes = list(background.ahead(asks, len(self.endpoints)))
        if answers := [outcome for outcome in outcomes if isinstance(outcome, Answer)]:
            return answers
        kind = Loading if any(isinstance(outcome, Loading) for outcome in outcomes) else Interrupted
        raise kind("; ".join(map(str, outcomes)))

    def _difference(self, answer: Answer) -> str | None:
        """How a server's data differs from this dataset, if it does."""
        ours, address = self.description, answer.endpoint.address
        theirs = answer.dataset(ours.name)
        if theirs is None:
            return f"{address} serves {[info.name for info in answer.listing.datasets]}, and no {ours.name!r}."
        if theirs.fingerprint != ours.fingerprint:
            return (
                f"{address} serves other data as {ours.name!r}: {theirs.rows:,} rows with fingerprint "
                f"{theirs.fingerprint}, not {ours.schema.rows:,} rows with fingerprint {ours.fingerprint}."
            )
        return None


def _ask(endpoint: Endpoint, seconds: float) -> Answer | Interrupted:
    try:
        return Answer(endpoint, endpoint.list_datasets(seconds))
    except Interrupted as cause:
        return cause


def _choose(answer: Answer, name: str | None) -> Description:
    names = [info.name for info in answer.listing.datasets]
    if name is None and len(names) != 1:
        raise ValueError(f"{answer.endpoint.address} serves {names}. Name one: connect(address, name).")
    info = answer.dataset(names[0] if name is None else name)
    if info is None:
        raise ValueError(f"{answer.endpoint.address}: {unknown_name('dataset', str(name), names)}")
    return Description.from_proto(info)


def _is_on_this_host(answer: Answer) -> bool:
    return bool(answer.listing.host_id) and answer.listing.host_id == host_id()


def _reachable_placement(description: Description, gpu_uuid: bytes | None) -> Placement:
    for placement in description.placements:
        if placement.location is not Location.GPU or placement.gpu_uuid == gpu_uuid:
            return placement
    where = " and ".join(placement.label for placement in description.placements)
    if gpu_uuid is None:
        raise CannotMap(
            f"it lies on {where}, and this stream delivers to the CPU. Deliver to that GPU (with no DataLoader "
            "workers), or serve with --device cpu."
        )
    raise CannotMap(f"it lies on {where}, and this trainer uses another GPU. Add that one to the server's --device.")
