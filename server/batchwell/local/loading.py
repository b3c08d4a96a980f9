"""`load`."""

import functools
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchwell.protocol.errors import BatchwellError, InputError

if TYPE_CHECKING:
    from batchwell.client import Dataset
    from batchwell.local.sharing import Held, Terms


def load(
    source: Any,
    *,
    name: str | None = None,
    device: str = "auto",
    workers: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    frozen: bool = False,
    refresh: bool = False,
    **reading: Any,
) -> "Dataset":
    """Read a dataset once, and share that copy between all of this user's processes on this machine.

    The user's own server holds it, and is started if need be. It drops the dataset `BATCHWELL_KEEP` seconds (600 by
    default) after the last process has let go. Of several processes that load the same thing, one reads it and the
    others wait. A copy is used only if its files, or its values, are still the same.

    Args:
        source: A path (`PATH[:ARRAYS]`), arrays, a table, a map-style dataset, or any other value that `serve` takes.
            Or a function that returns one, which is called only if `name` is neither held nor cached.
        name: What `batchwell status` and `batchwell remove` call it. A function's result is known by this alone.
        device: Where the data lies: "cpu", "disk", "cuda:0", or "cuda:0,cuda:1" for a copy on each. "auto" takes a
            copy that is held already, or else the first with room of every visible GPU, host memory and disk.
        workers: How many processes read a map-style dataset. By default one for each core.
        cache_dir: A folder that keeps what was decoded, for when the server has dropped it.
        frozen: Accept one draw of a map-style dataset whose samples are random.
        refresh: Read the source again, whatever is held or cached.
        **reading: The reading options of `batchwell serve`, with `_` for `-`, such as `classes="y"`.

    Returns:
        All the dataset's rows.

    Raises:
        BatchwellError: The source or an option cannot be served, or the data does not fit on `device`; these are also
            ValueErrors. Or this is not Linux, the socket folder is not this user's, or the server cannot start.

    Warns:
        UserWarning: An array or a column is left out, or something in the data is probably a mistake.

    Example:
        >>> import batchwell as bw
        >>> for x, y in bw.load("train.h5").batches(256, ("x", "y")):
        ...     pass
    """
    if sys.platform != "linux":
        raise BatchwellError("`load` needs Linux. Run a server in Docker, and `connect` to it from here.")
    from batchwell.client.dataset import Dataset
    from batchwell.client.link.remote import Remote
    from batchwell.client.rows.selection import Selection
    from batchwell.local import identity
    from batchwell.local.holding import HeldEndpoint, Hold
    from batchwell.local.sharing import Terms
    from batchwell.server.process.embedded import warnings_on

    _refuse_loader_arguments(reading)
    terms = Terms.from_environment(device, Path(cache_dir) if cache_dir else None)
    name, held = _share(source, name, terms, reading, workers=workers, frozen=frozen, refresh=refresh)
    paths = identity.absolute(source)
    read_again = functools.partial(_read_again, paths, name, terms, reading) if paths else None
    hold = Hold(terms, held.parcel.label.id, name, read_again)
    hold.adopt(held)
    remote = Remote([HeldEndpoint.of(hold)], name, "auto", None)
    for warning in warnings_on(remote.description, held.parcel.label.warnings):
        warnings.warn(warning, stacklevel=2)
    return Dataset(remote, Selection(range(remote.description.schema.rows)))


def _refuse_loader_arguments(reading: dict[str, Any]) -> None:
    if "part" in reading:
        raise InputError("`load` takes no part, since it gives a whole dataset. To hold a part: serve(..., part=...).")
    if "num_workers" in reading:
        raise InputError("`load` takes no num_workers. The processes that read the dataset once are workers=.")
    for name in ("batch_size", "shuffle", "drop_last", "transform"):
        if name in reading:
            raise InputError(f"`load` takes no {name}. Give it to the stream: load(...).batches({name}=...).")


def _share(
    source: Any, name: str | None, terms: "Terms", reading: dict[str, Any], *, refresh: bool = False, **map_style: Any
) -> tuple[str, "Held"]:
    from batchwell.local.identity import spec_of
    from batchwell.local.sharing import share
    from batchwell.protocol.description import Location
    from batchwell.server.planning import ReadOptions
    from batchwell.server.process.adding import reporting

    with reporting() as reporter:
        map_style |= {"progress": reporter.progress, "device": terms.device, "cache_dir": terms.cache_dir}
        map_style["make_room"] = functools.partial(reporter.make_room, Location.HOST)
        spec = spec_of(source, name, ReadOptions.parse(**reading), **map_style)
        return spec.name, share(spec, terms, reporter, refresh=refresh)


def _read_again(paths: Any, name: str, terms: "Terms", reading: dict[str, Any]) -> "Held":
    """For a dataset that is unpickled when nothing holds it. The trainer checks that the data is still the same."""
    return _share(paths, name, terms, reading)[1]
