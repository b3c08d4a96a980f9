"""How a trainer gets a dataset's values: from which server, and whether through a mapping."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from batchwell.client.link.answers import Answer
from batchwell.client.link.attachment import Attachment, CannotMap, attach
from batchwell.client.link.endpoint import Endpoint
from batchwell.protocol.description import Description, Location, Placement


class _OnAnotherHost(CannotMap):
    """The wire is the usual way to such a server, so this deserves no warning."""


@dataclass(frozen=True)
class Route:
    endpoint: Endpoint
    attachment: Attachment | None = None  # None: by the wire
    on_gpu: bool = False  # whether the attachment is of a GPU's copy
    expires: float = math.inf

    @property
    def transport(self) -> str:
        return "wire" if self.attachment is None else "cuda-ipc" if self.on_gpu else "shared-memory"

    @property
    def is_fallback(self) -> bool:
        return self.expires < math.inf

    @property
    def is_current(self) -> bool:
        return time.monotonic() < self.expires and (self.attachment is None or self.attachment.is_live)


class Refusal(NamedTuple):
    """Why a server's copy cannot be mapped."""

    endpoint: Endpoint
    cause: str
    is_on_this_host: bool


def best_route(replicas: Sequence[Answer], name: str, gpu_uuid: bytes | None) -> tuple[Route, list[Refusal]]:
    """A mapping of any of these servers' copies. Failing that, the wire to the nearest, and why each refused."""
    refusals = []
    for answer in replicas:
        try:
            return mapped_route(answer, name, gpu_uuid), []
        except CannotMap as refusal:
            cause = f"Cannot map {name!r} from {answer.endpoint.address}: {refusal}"
            refusals.append(Refusal(answer.endpoint, cause, not isinstance(refusal, _OnAnotherHost)))
    return Route(max(refusals, key=lambda each: each.is_on_this_host).endpoint), refusals


def mapped_route(answer: Answer, name: str, gpu_uuid: bytes | None) -> Route:
    """Map a server's copy for a trainer on that GPU, or on the CPU, or raise CannotMap."""
    if not answer.is_on_this_host:
        raise _OnAnotherHost(
            "the server is on another host, or in a sandbox that does not share its socket folder. "
            "Run a server on this host too, and list both addresses."
        )
    description = answer.describe(name)
    placement = _reachable_placement(description, gpu_uuid)
    try:
        attachment = attach(answer.endpoint, description, placement)
    except CannotMap:
        # The server may have stopped or restarted just then, or the ticket expired while this process was paused.
        attachment = attach(answer.endpoint, description, placement)
    return Route(answer.endpoint, attachment, placement.location is Location.GPU)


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
