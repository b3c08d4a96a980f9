"""What a mixture adds to a saved state. Users keep it in checkpoints, so every later release must open it.

"mixture" holds the length of an epoch, the place "since" which these weights have held, and "parts". Each part has
what identifies its data, its weight, and how many rows it had given then and now. A part that has been removed stays
listed, so that it goes on where it stopped if it comes back.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from batchwell.client.arguments import checked_integer
from batchwell.protocol.sampling.mixed import Mixed
from batchwell.protocol.sampling.steps import Cursor

_MOST_DRAWN = 2**128


class MixtureState(NamedTuple):
    order: Mixed
    identities: Mapping[str, str]  # of each part's data
    removed: Mapping[str, Mapping[str, Any]] = {}

    def save(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What goes under "mixture" in this state of its stream."""
        # Of passes that run side by side the furthest counts, so that a change gives none of their rows again.
        begun = [Cursor(*start) for start in state.get("next_passes", ()) if start[1]]
        drawn = self.order.drawn(max([Cursor(state["epoch"], state["position"]), *begun]))
        parts = {name: dict(entry) for name, entry in self.removed.items()}
        for name, part in self.order.parts.items():
            parts[name] = _entry(self.identities[name], part.weight, part.drawn, drawn[name])
        return {"rows": len(self.order), "since": list(self.order.start), "parts": parts}

    def load(self, state: Mapping[str, Any]) -> tuple["MixtureState", dict[str, Any]]:
        """This mixture going on from a state, and that state with its places cut to this mixture's epoch.

        Raises:
            ValueError: The state is damaged, or has other data under one of these names.
        """
        length = len(self.order)
        try:
            saved = state["mixture"]
            saved_length = checked_integer("rows", saved["rows"], 1)
            since = _cursor(saved["since"], saved_length, length)
            starts = [list(_cursor(each, saved_length, length)) for each in state.get("next_passes") or ()]
            cursor = _cursor((state["epoch"], state["position"]), saved_length, length)
            parts = {name: _entry(**entry) for name, entry in saved["parts"].items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The mixture's state is damaged: {error!r}") from None
        for name, identity in self.identities.items():
            if name in parts and parts[name]["data"] != identity:
                raise ValueError(
                    f"The state's part {name!r} is other data: it has {parts[name]['data']}, and this mixture has "
                    f"{identity}. Make that part as it was made then, or give it a new name to start it afresh."
                )
        weights = {name: entry["weight"] for name, entry in parts.items() if entry["weight"]}
        is_same = (weights, saved_length) == (self.order.weights, length)
        drawn = {name: entry["drawn_then" if is_same else "drawn"] for name, entry in parts.items()}
        order = replace(
            self.order,
            parts={name: part._replace(drawn=drawn.get(name, 0)) for name, part in self.order.parts.items()},
            start=since if is_same else cursor,
        )
        removed = {
            name: _entry(entry["data"], 0, entry["drawn"], entry["drawn"])
            for name, entry in parts.items()
            if name not in self.identities
        }
        return MixtureState(order, self.identities, removed), {**state, "position": cursor[1], "next_passes": starts}


def _entry(data: str, weight: float, drawn_then: int, drawn: int) -> dict[str, Any]:
    # A count is negative if `set_epoch` went back to before the part was added.
    counts = {"drawn_then": drawn_then, "drawn": drawn}
    checked = {key: checked_integer(key, count, -_MOST_DRAWN, _MOST_DRAWN) for key, count in counts.items()}
    return {"data": data, "weight": float(weight), **checked}


def _cursor(saved: Any, saved_length: int, length: int) -> Cursor:
    epoch, position = saved
    position = checked_integer("position", position, 0, saved_length)
    return Cursor(checked_integer("epoch", epoch, 0, 2**62), min(position, length))
