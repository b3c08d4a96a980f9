"""The stream of batches that takes a DataLoader's place."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, get_worker_info

from batchwell.client import state
from batchwell.client.arguments import checked_integer
from batchwell.client.devices import DeviceArgument, resolve_device
from batchwell.client.feeder import Feeder
from batchwell.client.link.remote import Remote
from batchwell.client.passes import Passes
from batchwell.client.ranks import Ranks, compare_with_other_ranks, job_ranks
from batchwell.client.transports.runs import Sampling
from batchwell.protocol.errors import BatchwellError, DatasetChanged
from batchwell.protocol.steps import Cursor, Deal, LastStep

if TYPE_CHECKING:
    from batchwell.client.dataset import Dataset

_PADS = {"steps": LastStep.PAD_STEPS, "batches": LastStep.PAD_BATCHES, "never": LastStep.PAD_NEVER}


class BatchStream(IterableDataset[Any]):
    """Batches of a dataset, an epoch a pass. Get one from `Dataset.batches`."""

    batch_sampler = None  # frameworks look here, and at `sampler`, for a `set_epoch`

    def __init__(
        self,
        dataset: "Dataset",
        remote: Remote,
        sampling: Sampling,
        batch_size: int,
        fields: Any,
        *,
        drop_last: bool,
        pad: str,
        transform: Callable[[Any], Any] | None,
        device: DeviceArgument,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        if pad not in _PADS:
            raise ValueError(f"pad must be one of {tuple(_PADS)}, not {pad!r}.")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of the batch, not {transform!r}.")
        if (rank is None) != (world_size is None):
            raise ValueError("Give rank and world_size together, or leave both to torch.distributed.")
        self._given_ranks = None
        if world_size is not None:
            world_size = checked_integer("world_size", world_size, 1)
            self._given_ranks = Ranks(checked_integer("rank", rank, 0, world_size - 1), world_size)
        self._dataset = dataset
        self._description = remote.description
        self._sampling = sampling
        self._batch_size = batch_size
        self._last_step = LastStep.DROP if drop_last else _PADS[pad]
        self._device = device
        self._feeder = Feeder(remote, sampling, fields, transform)
        self._passes = Passes()
        self._parents_ranks: Ranks | None = None
        _streams.add(self)

    def __repr__(self) -> str:
        return f"<BatchStream of {self._dataset!r}, batch size {self._batch_size}>"

    @property
    def dataset(self) -> "Dataset":
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def sampler(self) -> "_Sampler":
        """For code that calls `loader.sampler.set_epoch`."""
        return _Sampler(self)

    @property
    def transport(self) -> str:
        """How batches come to this process: "cuda-ipc", "shared-memory" or "wire"."""
        return self._feeder.transport(resolve_device(self._device))

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        return self._deal(self._ranks()).count(0)

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is None:
            return self._pass_in_trainer()
        return self._pass_in_worker(self._passes.begin_in_worker())

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded position inside it is kept."""
        self._passes.set_epoch(checked_integer("epoch", epoch, 0, 2**62))

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, from which a stream goes on after the last batch that this one handed over."""
        self._passes.hear_workers()
        if self._passes.is_behind_workers and get_worker_info() is None:
            raise BatchwellError(
                "This stream runs in a DataLoader's workers, so this process cannot know its position. Use "
                "torchdata's StatefulDataLoader and save its state_dict(), or iterate over the stream itself."
            )
        return state.save(self._description, self._sampling, self._passes.reached, self._workers_deal())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state in the next pass, with any batch size, world size or transport."""
        cursor = state.load(self._description, self._sampling, state_dict, self._workers_deal())
        self._passes.load(cursor)
        if get_worker_info() is not None:
            self._passes.tell_trainer(cursor.epoch)  # a loader whose pass had ended never asks for a batch of it

    def stats(self) -> dict[str, float]:
        """Totals over this process's passes. `waited_share` is the part of their time spent waiting for batches."""
        return self._feeder.meter.stats()

    def _pass_in_trainer(self) -> Iterator[Any]:
        passes = self._passes
        deal = self._deal(self._agreed_ranks())
        start, decision = passes.begin_in_trainer()
        # One rank's look at a batch must not put it an epoch ahead of the others, nor spoil a resume.
        peek_is_free = passes.is_loaded or deal.world_size > 1
        for batch, position in self._feeder.epoch(deal, start, resolve_device(self._device)):
            passes.reached = Cursor(start.epoch + 1, 0) if deal.is_over(position) else Cursor(start.epoch, position)
            if not peek_is_free:
                passes.use_up(start.epoch, decision)
            peek_is_free = False
            yield batch
        passes.use_up(start.epoch, decision)
        passes.reached = passes.next

    def _pass_in_worker(self, start: Cursor) -> Iterator[Any]:
        self._passes.tell_trainer(start.epoch)
        self._agreed_ranks()
        deal = self._workers_deal()
        assert deal is not None
        for batch, position in self._feeder.epoch(deal, start, resolve_device(self._device)):
            # It stays in this epoch even after its last batch, since other workers may have more.
            self._passes.reached = Cursor(start.epoch, min(position, deal.rows))
            yield batch

    def _deal(self, ranks: Ranks, worker: int = 0, workers: int = 1) -> Deal:
        rows = len(self._sampling.selection)
        batch_size = min(self._batch_size, rows + 1)  # any larger one deals the same
        return Deal(rows, batch_size, self._last_step, ranks.rank, ranks.world_size, worker, workers)

    def _workers_deal(self) -> Deal | None:
        worker = get_worker_info()
        return self._deal(self._ranks(), worker.id, worker.num_workers) if worker else None

    def _ranks(self) -> Ranks:
        if self._given_ranks:
            return self._given_ranks
        return self._parents_ranks if self._parents_ranks and get_worker_info() else job_ranks()

    def _compared_ranks(self) -> Ranks:
        ranks = self._ranks()
        if ranks.world_size > 1 and ranks[:2] == job_ranks()[:2] and get_worker_info() is None:
            return ranks._replace(conflict=compare_with_other_ranks(self._description))
        return ranks

    def _agreed_ranks(self) -> Ranks:
        ranks = self._compared_ranks()
        if ranks.conflict:
            raise DatasetChanged(ranks.conflict)
        return ranks

    def _prepare_for_workers(self) -> None:
        if get_worker_info() is None:
            self._passes.prepare_for_workers()
            self._parents_ranks = self._compared_ranks()

    def __getstate__(self) -> dict[str, Any]:
        self._prepare_for_workers()
        return self.__dict__

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        _streams.add(self)


class _Sampler:
    def __init__(self, stream: BatchStream) -> None:
        self.set_epoch = stream.set_epoch


_streams: weakref.WeakSet[BatchStream] = weakref.WeakSet()


def _prepare_all_for_workers() -> None:
    for stream in list(_streams):
        stream._prepare_for_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_all_for_workers)
