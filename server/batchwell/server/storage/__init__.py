"""Storage: from recipes to finished segments, on GPUs, in host memory or on disk."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from batchwell.protocol.description import Location
from batchwell.server.plan import Recipe
from batchwell.server.storage.cache import users_cache_folder
from batchwell.server.storage.job import Job
from batchwell.server.storage.placing import Placer
from batchwell.server.storage.transfer import Progress
from batchwell.server.stored import Stored

__all__ = ["store"]


def store(
    recipes: Sequence[Recipe],
    *,
    device: str = "auto",
    cache_dir: Path | None = None,
    progress: Progress | None = None,
) -> list[Stored]:
    """Load every recipe, or none. Afterwards this process holds their descriptors and nothing else.

    `progress` gets a dataset's name, its bytes done and its bytes in all, from any thread but one call at
    a time. It is also called while only checking or waiting, and may raise to cancel.
    """
    placer = Placer(device)
    if cache_dir is not None:
        cache_dir = cache_dir.expanduser().absolute()
    elif placer.wants_disk:
        cache_dir = users_cache_folder()

    with ExitStack() as opened, ExitStack() as undo:
        jobs = [Job(recipe, cache_dir, progress, opened) for recipe in recipes]
        places = [placer.place(job.recipe.name, job.schema.nbytes) for job in jobs]
        for index, place in enumerate(places):
            if place.location is Location.DISK and cache_dir is None:
                jobs[index] = Job(recipes[index], users_cache_folder(), progress, opened)

        entries = {job.slot.path for job in jobs if job.slot}
        stored = []
        for job, place in zip(jobs, places, strict=True):
            stored.append(job.run(place, entries))
            undo.callback(stored[-1].close)
        undo.pop_all()
    return stored
