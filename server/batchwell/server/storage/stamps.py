"""Telling whether source files have changed, without reading them."""

import os
import time
from collections.abc import Iterable

import xxhash

_SECOND = 10**9
# A file written twice within one tick of its file system's clock shows no trace of the second time.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND


def stamp(paths: Iterable[str | os.PathLike[str]]) -> str:
    """A hash that any later write to, or replacement of, one of these files alters."""
    digest = xxhash.xxh3_128()
    newest = 0
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            facts: tuple[int, ...] = ()
        else:
            # Unlike the modification time, the change time cannot be set back (cp -p, rsync, tar).
            facts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            newest = max(newest, status.st_ctime_ns)
        digest.update(os.fsencode(path) + f"\0{facts}\0".encode())
    tick = _FINE_TICK if newest % _SECOND else _COARSE_TICK
    if 0 < (left := newest + tick - time.time_ns()) <= 2 * tick:
        time.sleep(left / _SECOND)
    return digest.hexdigest()
