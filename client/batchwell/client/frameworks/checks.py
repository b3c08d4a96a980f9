"""What a stream asks about its callers, to catch a framework that would lose or repeat rows silently."""

import functools
import sys

from batchwell.client.frameworks import accelerate, lightning, pytorch, ray, transformers
from batchwell.client.frameworks.library import Callers
from batchwell.protocol.sampling.steps import Cursor, EpochShard

_FRAMEWORKS = (lightning.LIGHTNING, accelerate.ACCELERATE, transformers.TRANSFORMERS, ray.RAY)
_MODULES = frozenset(name for each in _FRAMEWORKS for name in (*each.packages, *each.functions))


def framework_callers() -> Callers:
    """The stack is walked once, and only if a framework has been imported."""
    return Callers(_watched_modules(frozenset(sys.modules.keys() & _MODULES)))


def refuse_second_sharding(callers: Callers, world_size: int) -> None:
    fix = transformers.LOADER_FIX if transformers.is_calling(callers) else accelerate.SHARDING_FIX
    accelerate.refuse_second_sharding(callers, world_size, fix)


def refuse_rebuilding() -> None:
    """A framework may ask for the sampler to build another DataLoader, as if the stream were one."""
    callers = framework_callers()
    ray.refuse_new_sampler(callers)
    fix = transformers.SKIPPING_FIX if transformers.is_calling(callers) else accelerate.SKIPPING_FIX
    accelerate.refuse_skipping(callers, fix)


def is_training_loop(callers: Callers) -> bool:
    """Whether a pass is for certain more than a peek, even if it stops after one batch."""
    return lightning.fetching_fit_loop(callers) is not None


def check_pass(callers: Callers, stream: object, shard: EpochShard, start: Cursor) -> None:
    """Call as a pass starts, in the trainer or in the first worker."""
    ray.warn_of_prefetching(callers)
    fetcher = pytorch.current_fetcher() if pytorch.is_called_by_loader() else None
    if fetcher and pytorch.LOADERS.read(fetcher.object, "dataset") is stream:
        collate = transformers.unwrapped_collator(pytorch.LOADERS.read(fetcher.object, "collate_fn"))
        fix = transformers.LOADER_FIX if transformers.is_calling(callers) else "Pass batch_size=None to the DataLoader."
        pytorch.warn_of_extra_axis(fetcher, collate, fix)
        lightning.warn_of_replay(callers, start)
    elif callers and not callers.find(pytorch.FETCH_MODULE):
        transformers.refuse_uneven_gathering(callers, shard)
        lightning.warn_of_epoch_cut_short(callers, shard, start)
        lightning.warn_of_withheld_state(callers, start)


@functools.cache
def _watched_modules(imported: frozenset[str]) -> frozenset[str]:
    """Cached, so that the frameworks are checked only when another of their modules has been imported."""
    for framework in _FRAMEWORKS:
        framework.check()
    return imported | {pytorch.FETCH_MODULE} if imported else imported
