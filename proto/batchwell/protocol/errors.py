"""The errors that both ends raise, and the wording that they share."""

import difflib
from collections.abc import Collection

_MOST_NAMES_LISTED = 30


class BatchwellError(Exception):
    """Base of the errors that are not a bad argument."""


class ServerUnavailable(BatchwellError):
    """No server answered in time."""


class DatasetChanged(BatchwellError):
    """A server holds other data than this trainer, or another rank, started with."""


class ProtocolError(BatchwellError):
    """The other end sent something that the contract does not allow."""


class InputError(BatchwellError, ValueError):
    """A file or an option that cannot be served. The message names the cause and the fix."""


def unknown_name(kind: str, name: str, known: Collection[str]) -> str:
    """Say that there is no `kind` called `name`, suggest the nearest, and list what there is."""
    names = list(known)
    by_lower_case = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(name.lower()[:200], by_lower_case, n=1, cutoff=0.5)
    guess = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(map(repr, names[:_MOST_NAMES_LISTED])) or "none"
    if len(names) > _MOST_NAMES_LISTED:
        listed += f" and {len(names) - _MOST_NAMES_LISTED:,} more"
    return f"There is no {kind} {name[:200]!r}.{guess} Available: {listed}."


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"
