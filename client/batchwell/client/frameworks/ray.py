"""Ray Train's `prepare_data_loader`, which shards a stream as if it were a DataLoader, and takes its batches early."""

import warnings

from batchwell.client.frameworks.library import Callers, Library
from batchwell.protocol.errors import BatchwellError

_PREPARING_MODULE, _PREPARE = "ray.train.v2.torch.train_loop_utils", "prepare_data_loader"
_WRAPPER_MODULE, _PREFETCH = "ray.train.torch.train_loop_utils", "_WrappedDataLoader._prefetch_next_batch"

RAY = Library(
    "Ray",
    "2.61",
    "a stream inside prepare_data_loader loses a batch at each resume without a warning. Leave that call out.",
    {_PREPARING_MODULE: [_PREPARE], _WRAPPER_MODULE: [_PREFETCH]},
)

_FIX = "Leave that call out: the stream is sharded and on the device already."


def refuse_new_sampler(callers: Callers) -> None:
    """With several workers Ray asks for the sampler, to build a DataLoader from attributes that a stream lacks."""
    if callers.find(_PREPARING_MODULE, f"{_PREPARE}.<locals>.with_sampler"):
        raise BatchwellError(f"Ray's prepare_data_loader takes a DataLoader, and not a Batchwell stream. {_FIX}")


def warn_of_prefetching(callers: Callers) -> None:
    if callers.find(_WRAPPER_MODULE, _PREFETCH):
        warnings.warn(
            "Ray's prepare_data_loader takes each of this stream's batches one step early, so a run that resumes "
            f"from the stream's state would lose a batch. {_FIX}",
            stacklevel=1,
        )
