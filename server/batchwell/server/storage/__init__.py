"""Storage: from dataset specs to finished segments, on GPUs, in host memory or on disk."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from batchwell.protocol.description import Location
from batchwell.server.cache_folder import users_cache_folder
from batchwell.server.planning.plan import DatasetSpec
from batchwell.server.progress import Progress
from batchwell.server.storage.builder import DatasetBuilder
from batchwell.server.storage.gpu_access import Gpus, LocalGpus
from batchwell.server.storage.placing import Neighbours, Placer
from batchwell.server.stored import Stored

__all__ = ["store"]


def store(
    specs: Sequence[DatasetSpec],
    *,
    device: str = "auto",
    cache_dir: Path | None = None,
    progress: Progress | None = None,
    gpus: Gpus | None = None,
    neighbours: Neighbours | None = None,
    track: bool = False,
    refresh: bool = False,
) -> list[Stored]:
    """Load every dataset, or none. Afterwards this process holds their descriptors and nothing else.

    `progress` gets a dataset's name, its bytes done and its bytes in all, from any thread but one call at
    a time. It is also called while only checking or waiting, and may raise to cancel.
    `gpus` makes the CUDA calls, by default in this process. `neighbours` are the datasets that a running server holds.
    With `track`, each result has its provenance even without a cache. With `refresh`, cache entries are rebuilt.
    """
    placer = Placer(device, gpus or LocalGpus(), neighbours)
    if cache_dir is not None:
        cache_dir = cache_dir.expanduser().absolute()
    elif placer.wants_disk:
        cache_dir = users_cache_folder()

    for spec in specs:
        spec.download(progress)
    with ExitStack() as opened, ExitStack() as undo:
        builders = [DatasetBuilder(spec, cache_dir, progress, opened, track=track, refresh=refresh) for spec in specs]
        places = [placer.place(builder.spec.name, builder.schema) for builder in builders]
        for builder, place in zip(builders, places, strict=True):
            if place.location is Location.DISK and cache_dir is None:
                builder.use_cache(users_cache_folder())

        entries = {builder.slot.path for builder in builders if builder.slot}
        stored = []
        for builder, place in zip(builders, places, strict=True):
            stored.append(builder.run(place, entries))
            undo.callback(stored[-1].close)
        for spec in specs:
            spec.download(None)  # raises if another server has updated a URL's copy meanwhile
        undo.pop_all()
    return stored
