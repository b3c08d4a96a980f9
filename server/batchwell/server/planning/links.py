"""Refusing a downloaded file that links to one which was not downloaded."""

import os
from collections.abc import Sequence
from pathlib import Path

from batchwell.protocol.errors import InputError
from batchwell.server.planning.columns import Shard
from batchwell.server.planning.selection import matches
from batchwell.server.sources.source import Location


def check_links(location: Location, shards: Sequence[Shard]) -> None:
    """HDF5 would leave the array out, or read it from any file of that name on this machine."""
    if not location.download:
        return
    patterns = [each.strip().strip("/") for each in (location.selector, *location.selector.split(","))]
    for shard in shards:
        for name, file in shard.contents.links:
            assert shard.path
            target = Path(os.path.normpath(shard.path.parent / file))
            is_wanted = any(not each or matches(each, name) or each.startswith(f"{name}/") for each in patterns)
            if is_wanted and not (target.is_relative_to(location.download.folder) and target.is_file()):
                raise InputError(
                    f"{location.text}: {name!r} lies in another file, {file!r}, and links are not followed at a URL. "
                    "Download the files and serve their path, or choose other arrays with :ARRAYS."
                )
