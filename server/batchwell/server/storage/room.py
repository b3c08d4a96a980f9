"""How much a segment can take of this machine's memory, within its container's limits, and of a disk."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROC = Path("/proc")

# By file system type: a group's limit, its usage, and the prefix of the statistics that include its children.
_CGROUP_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": ("memory.max", "memory.current", ""),
}


class _Mount(NamedTuple):
    device: str  # "major:minor"
    root: str
    point: Path
    kind: str
    options: list[str]


def free_memory(proc: Path = _PROC) -> int:
    """The bytes that this process can still allocate, counting page cache as free."""
    machine = _read_table(proc / "meminfo")["MemAvailable:"] * 1024
    return max(0, min([machine, *_free_in_cgroups(proc)]))


def free_disk(folder: Path) -> int:
    """The bytes that a file in `folder`, which need not exist yet, can take."""
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    free = shutil.disk_usage(existing).free
    number = existing.stat().st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    in_memory = any(each.device == device and each.kind == "tmpfs" for each in _mounts(_PROC))
    return min(free, free_memory()) if in_memory else free


def memory_cgroups(proc: Path = _PROC) -> Iterator[tuple[Path, str]]:
    """The folder and kind of each control group that may limit our memory, innermost first."""
    ours = {}
    with suppress(FileNotFoundError):
        for line in (proc / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                ours["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for mount in _mounts(proc):
        if mount.kind in ours and (mount.kind == "cgroup2" or "memory" in mount.options):
            # A container's mount starts at its own group, whatever the host calls that.
            group = ours[mount.kind]
            below = group.relative_to(mount.root) if group.is_relative_to(mount.root) else PurePosixPath()
            yield from ((mount.point / each, mount.kind) for each in (below, *below.parents))


def _free_in_cgroups(proc: Path) -> Iterator[int]:
    for folder, kind in memory_cgroups(proc):
        limit_file, usage_file, prefix = _CGROUP_FILES[kind]
        with suppress(OSError, ValueError):  # no memory controller here, or the limit is "max"
            limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
            statistics = _read_table(folder / "memory.stat")
            # Not "cache" or "file", which include other servers' segments.
            reclaimable = (f"{prefix}active_file", f"{prefix}inactive_file", "slab_reclaimable")
            yield limit - usage + sum(statistics.get(name, 0) for name in reclaimable)


def _mounts(proc: Path) -> Iterator[_Mount]:
    for line in (proc / "self/mountinfo").read_text(errors="surrogateescape").splitlines():
        mine, _, file_system = line.partition(" - ")
        device, root, point = map(_unescape, mine.split(" ")[2:5])
        kind, *_, options = file_system.split(" ")
        yield _Mount(device, root, Path(point), kind, options.split(","))


def _unescape(word: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), word)


def _read_table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
