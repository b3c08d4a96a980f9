"""Asking several servers at once what they hold."""

import functools
import queue
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchwell.client.link import background, threads
from batchwell.client.link.attachment import reaches_socket
from batchwell.client.link.channels import Interrupted
from batchwell.client.link.endpoint import Endpoint, Loading
from batchwell.protocol.description import Description, full_fingerprint
from batchwell.protocol.errors import unknown_name
from batchwell.protocol.handles import host_id
from batchwell.v1 import batchwell_pb2 as pb

# A replica whose machine is off never answers, and must not hold up every worker that starts.
_SLOW_REPLICA_SECONDS = 1
_MOST_FAILURES_LISTED = 8


class Answer(NamedTuple):
    """A server, and the datasets that it listed."""

    endpoint: Endpoint
    listing: pb.ListDatasetsResponse

    @property
    def is_on_this_host(self) -> bool:
        """Equal boot ids prove it. A sandbox gives each container its own or none, so then the socket is tried."""
        if self.listing.host_id and self.listing.host_id == host_id():
            return True
        return any(reaches_socket(self.endpoint, Description.from_proto(info)) for info in self.listing.datasets[:1])

    def dataset(self, name: str) -> pb.DatasetInfo | None:
        return next((info for info in self.listing.datasets if info.name == name), None)

    def part(self, name: str) -> pb.PartInfo | None:
        info = self.dataset(name)
        return info.part if info is not None and info.HasField("part") else None

    def describe(self, name: str | None) -> Description:
        names = [info.name for info in self.listing.datasets]
        if name is None and len(names) != 1:
            raise ValueError(f"{self.endpoint.address} serves {names}. Name one: connect(address, name).")
        info = self.dataset(names[0] if name is None else name)
        if info is None:
            raise ValueError(f"{self.endpoint.address}: {unknown_name('dataset', str(name), names)}")
        return Description.from_proto(info)

    def difference(self, ours: Description) -> str | None:
        """How this server's data differs from a dataset, if it does."""
        address, theirs = self.endpoint.address, self.dataset(ours.name)
        if theirs is None:
            return f"{address} serves {[info.name for info in self.listing.datasets]}, and no {ours.name!r}."
        if (fingerprint := full_fingerprint(theirs.fingerprint, theirs.varying_fingerprint)) != ours.full_fingerprint:
            return (
                f"{address} serves other data as {ours.name!r}: {theirs.rows:,} rows with fingerprint "
                f"{fingerprint}, not {ours.schema.rows:,} rows with fingerprint {ours.full_fingerprint}."
            )
        return None


class Outcomes(NamedTuple):
    answers: list[Answer]  # of the servers that are ready, in the order given
    failures: list[Interrupted]
    is_any_down: bool  # which includes a server that was not waited for

    def interruption(self, *causes: str) -> Interrupted:
        kind = Loading if any(isinstance(failure, Loading) for failure in self.failures) else Interrupted
        return kind("; ".join([*causes, *map(str, self.failures[:_MOST_FAILURES_LISTED])]))


def ask_all(endpoints: Sequence[Endpoint], seconds: float, is_acceptable: Callable[[Answer], bool]) -> list[Answer]:
    """The answers of `ask_each`. Raises Interrupted if there is none."""
    outcomes = ask_each(endpoints, seconds, is_acceptable)
    if not outcomes.answers:
        raise outcomes.interruption()
    return outcomes.answers


def ask_each(endpoints: Sequence[Endpoint], seconds: float, is_acceptable: Callable[[Answer], bool]) -> Outcomes:
    """Once an answer `is_acceptable`, the others get only a moment more."""
    finished: queue.SimpleQueue[Endpoint] = queue.SimpleQueue()  # written in C, so Ctrl-C cannot leave it locked
    tasks = {
        endpoint: background.submit(functools.partial(_ask, endpoint, seconds, finished)) for endpoint in endpoints
    }
    for _ in tasks:
        if isinstance(outcome := tasks[finished.get()].result(), Answer) and is_acceptable(outcome):
            threads.wait_until(lambda: all(task.done() for task in tasks.values()), _SLOW_REPLICA_SECONDS)
            break
    outcomes = [task.result() for task in tasks.values() if task.done()]
    answers = [outcome for outcome in outcomes if isinstance(outcome, Answer)]
    failures = [outcome for outcome in outcomes if isinstance(outcome, Interrupted)]
    return Outcomes(answers, failures, len(answers) < len(tasks))


def _ask(endpoint: Endpoint, seconds: float, finished: queue.SimpleQueue[Endpoint]) -> Answer | Interrupted:
    try:
        return Answer(endpoint, endpoint.list_datasets(seconds))
    except Interrupted as cause:
        return cause
    finally:
        finished.put(endpoint)
