"""A trainer's place in its `torch.distributed` job."""

import json
from typing import NamedTuple

import torch.distributed as dist

from batchwell.protocol.description import Description

_connected: set[str] = set()  # the fingerprints that this process has opened
_verdicts: dict[str, str | None] = {}  # for each that it has streamed as one of several ranks


class Ranks(NamedTuple):
    rank: int = 0
    world_size: int = 1
    conflict: str | None = None  # how another rank's data differs; a value, because a worker must raise it


def note_connected(description: Description) -> None:
    _connected.add(description.fingerprint)


def job_ranks() -> Ranks:
    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    return Ranks()


def compare_with_other_ranks(description: Description) -> str | None:
    """Say so if another rank shards other data than this one.

    It goes through the job's store and not a collective, which would hang if only one rank looked at a batch. The
    first rank to stream its n-th dataset writes it down, and later ones compare. Ranks may stream datasets in
    different orders, so there is a conflict only where neither has even opened the other's.
    """
    ours = description.fingerprint
    if ours not in _verdicts:
        note_connected(description)
        entry = {
            "rank": dist.get_rank(),
            "name": description.name,
            "rows": description.schema.rows,
            "fingerprint": ours,
            "connected": sorted(_connected),
        }
        store = dist.distributed_c10d._get_default_store()  # torch has no public way to it
        first = json.loads(store.compare_set(f"batchwell/dataset/{len(_verdicts)}", "", json.dumps(entry)))
        _verdicts[ours] = None
        if first["fingerprint"] not in _connected and ours not in first["connected"]:
            first_rank, this_rank = (
                "rank {rank} has {name!r} with {rows:,} rows and fingerprint {fingerprint}".format(**each)
                for each in (first, entry)
            )
            _verdicts[ours] = (
                f"The ranks' servers hold different data: {first_rank}, but {this_rank}. Serve the same data to "
                "every rank. If each is meant to read its own, pass rank=0, world_size=1."
            )
    return _verdicts[ours]
