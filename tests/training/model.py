"""The promises about order and steps, written as plainly as they go, and ways to look at a stream."""

import itertools
import warnings

import numpy as np
from torch.utils.data import DataLoader

from batchwell.protocol.order import shuffled


def order(rows, epoch, seed=0):
    """The rows of an epoch. `rows` is a count, or the dataset's row numbers."""
    rows = np.arange(rows) if isinstance(rows, int) else np.asarray(rows)
    return rows[shuffled(len(rows), seed, epoch, np.arange(len(rows)))].tolist()


def dealt(rows, batch_size, rank=0, world_size=1, drop_last=False):
    """One rank's batches of these rows, without padding."""
    batches = []
    for start in range(0, len(rows), batch_size * world_size):
        step = rows[start : start + batch_size * world_size]
        if len(step) == batch_size * world_size or not drop_last:
            batches.append(np.array_split(step, world_size)[rank].tolist())
    return [batch for batch in batches if batch]


def batches_of(stream, most=None):
    """One pass, or its first batches, over a stream whose template is a lone field."""
    return [batch.tolist() for batch in itertools.islice(stream, most)]


def rows_of(stream, most=None):
    return [row for batch in batches_of(stream, most) for row in batch]


def loader_of(stream, workers, kind=DataLoader, **options):
    """With forked workers by default, which start in milliseconds."""
    if workers:
        options = {"multiprocessing_context": "fork", "timeout": 100, **options}
    return kind(stream, batch_size=None, num_workers=workers, **options)


def ignore_torchs_advice():
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    warnings.filterwarnings("ignore", ".*set_vital")  # torchdata's use of torch
