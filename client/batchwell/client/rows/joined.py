"""Several datasets' rows end to end, in the place of one served dataset. Both `concat` and `mix` are made of it."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from batchwell.client.link.channels import Interrupted
from batchwell.client.link.endpoint import Endpoint
from batchwell.client.link.outage import DEFAULT_SECONDS, Outage
from batchwell.client.link.remote import Remote
from batchwell.client.link.routes import Route
from batchwell.client.rows.agreement import Described, joined_description, joined_view
from batchwell.client.rows.part_layout import places_by_part
from batchwell.client.rows.selection import Selection
from batchwell.client.rows.spans import STORED_ROWS, View
from batchwell.protocol.dtypes import DTYPES
from batchwell.protocol.schema import FieldSpec
from batchwell.protocol.segments import Rows
from batchwell.protocol.segments.spans import offsets_of

T = TypeVar("T")

_MOST_COMPARED_PARTS = 64  # up to here, comparing with each part's first row is quicker than a search

# Each sample's part travels like a field. No real field's name starts with "/".
PART_NUMBERS = FieldSpec("/part", DTYPES["int64"], ())


class Part(NamedTuple):
    origin: "Origin"
    selection: Selection

    @property
    def described(self) -> Described:
        return Described(self.origin.description, self.selection)


class Served(NamedTuple):
    """A served dataset that rows come from. A part that is itself joined has several."""

    remote: Remote
    view: View


class Piece(NamedTuple):
    """Those of some joined rows that come from one served dataset."""

    served: int  # an index into `Joined.served`
    places: Rows  # among the joined rows that were asked for, in ascending order
    rows: Rows  # of that dataset's view


class JoinedRoute(NamedTuple):
    joined: "Joined"
    routes: list[Route]  # to each of `Joined.served`

    @property
    def endpoint(self) -> Endpoint:
        """Where the trainer reports its progress."""
        return self.routes[0].endpoint

    @property
    def is_current(self) -> bool:
        return all(route.is_current for route in self.routes)


class Joined:
    """It has what templates, readers and feeders use of a `Remote`.

    Args:
        name: For people.
        parts: By what errors call them.
        keeps_row_numbers: Whether `ROW` is what each part would give, and not the row's number in the whole.

    Raises:
        ValueError: A part is empty, or the parts' fields disagree.
    """

    def __init__(self, name: str, parts: Mapping[str, Part], *, keeps_row_numbers: bool) -> None:
        for label, part in parts.items():
            if not len(part.selection):
                raise ValueError(f"There are no rows in {label}. Leave it out.")
        described = {label: part.described for label, part in parts.items()}
        self.description = joined_description(name, described)
        self.view = joined_view(described)
        self.parts = list(parts.values())
        self.served: list[Served] = []
        first_served = []
        for origin, selection in self.parts:
            first_served.append(len(self.served))
            view = selection.view or STORED_ROWS
            self.served += origin.served if isinstance(origin, Joined) else [Served(origin, view)]
        self._first_served = np.array(first_served)
        self.timeout = max(DEFAULT_SECONDS if each.timeout is None else each.timeout for each, _ in self.served)
        self._firsts = offsets_of(np.array([len(part.selection) for part in self.parts]))
        self._keeps_row_numbers = keeps_row_numbers

    def locate(self, rows: Rows) -> tuple[Rows, Rows]:
        """For each of these rows, an index into `served` and its row in that dataset's view."""
        parts, own = self._own_rows(rows)
        served = self._first_served.take(parts, mode="clip")  # the quickest mode
        for index, (origin, _) in enumerate(self.parts):
            if isinstance(origin, Joined):
                places = np.flatnonzero(parts == index)
                inner, own[places] = origin.locate(own[places])
                served[places] += inner
        return served, own

    def pieces(self, rows: Rows) -> list[Piece]:
        served, own = self.locate(rows)
        return [Piece(index, places, own[places]) for index, places in places_by_part(served)]

    def numbers(self, column: FieldSpec, rows: Rows) -> Rows:
        """What `PART` or `ROW` gives for these rows."""
        if column is PART_NUMBERS:
            return self._part_numbers(rows)
        if not self._keeps_row_numbers:
            return rows
        parts, own = self._own_rows(rows)
        for index, (_, selection) in enumerate(self.parts):
            if selection.view is not None:
                own[parts == index] = selection.view.row_numbers(own[parts == index])
        return own

    def names(self) -> "JoinedNames":
        """Raises ValueError if a part's samples have none."""
        for remote, _ in self.served:
            remote.names()
        return JoinedNames(self)

    def route(self, gpu_uuid: bytes | None, *, quiet: bool = False) -> JoinedRoute:
        """Each part waits for its own servers, as long as its own timeout says."""
        attempts = ((remote, functools.partial(remote.route, gpu_uuid, quiet=quiet)) for remote, _ in self.served)
        return JoinedRoute(self, [remote.retry(attempt) for remote, attempt in attempts])

    def retry(self, attempt: Callable[[], T]) -> T:
        return Outage(self.timeout).retry(attempt, self.recover)

    def recover(self, cause: Interrupted, outage: Outage) -> None:
        for remote, _ in self.served:
            remote.forget_routes()
        outage.wait(cause)

    def _part_numbers(self, rows: Rows) -> Rows:
        if len(self.parts) > _MOST_COMPARED_PARTS:
            return self._firsts[1:].searchsorted(rows, side="right")
        numbers = np.zeros(len(rows), np.uint8)
        for first in self._firsts[1:-1]:
            numbers += (rows >= first).view(np.uint8)
        return numbers.astype(np.int64)

    def _own_rows(self, rows: Rows) -> tuple[Rows, Rows]:
        """Each row's part, and the row that the part's selection has there."""
        parts = self._part_numbers(rows)
        own = rows - self._firsts.take(parts, mode="clip")
        for index, (_, selection) in enumerate(self.parts):
            if not (isinstance(selection.rows, range) and selection.rows == range(len(selection))):
                places = np.flatnonzero(parts == index)
                own[places] = selection.sampler.rows(0, own[places])
        return parts, own


class JoinedNames(NamedTuple):
    joined: Joined

    def take(self, rows: Rows) -> list[str]:
        names = np.empty(len(rows), object)
        for served, places, own in self.joined.pieces(rows):
            remote, view = self.joined.served[served]
            names[places] = np.array(remote.names().take(view.row_numbers(own)), object)
        return list(names)


Origin = Remote | Joined  # where a dataset's rows come from
