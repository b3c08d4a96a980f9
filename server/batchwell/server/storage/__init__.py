"""Storage: from recipes to finished segments."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from batchwell.protocol.description import Description
from batchwell.protocol.errors import InputError, format_bytes
from batchwell.server.plan import Recipe
from batchwell.server.storage.host import HostDraft
from batchwell.server.storage.room import free_memory
from batchwell.server.storage.sink import Meter, Progress, load
from batchwell.server.storage.survey import survey
from batchwell.server.stored import Stored


def store(
    recipes: Sequence[Recipe],
    *,
    device: str = "auto",
    cache_dir: Path | None = None,
    progress: Progress | None = None,
) -> list[Stored]:
    if device not in ("auto", "cpu"):
        raise InputError(f"Cannot use the device {device!r}. Use --device cpu.")
    plans = [recipe.plan() for recipe in recipes]
    needed, free = sum(plan.schema.nbytes for plan in plans), free_memory()
    if needed > free:
        raise InputError(
            f"The data takes {format_bytes(needed)}, but {format_bytes(free)} of memory is free."
        )
    stored = []
    with ExitStack() as undo:
        for plan in plans:
            meter = Meter(plan.name, plan.schema, progress)
            meter.advance(0)
            with closing(HostDraft(plan.schema.nbytes)) as draft:
                load(plan, draft, meter)
                fingerprint, bounds = survey(plan.schema, draft, meter.advance)
                placements, descriptors = zip(*draft.finish(), strict=True)
            description = Description(plan.name, plan.schema, fingerprint, placements, bounds, plan.left_out)
            stored.append(Stored(description, descriptors, tuple(plan.notes), tuple(plan.warnings)))
            undo.callback(stored[-1].close)
        undo.pop_all()
    return stored
