"""The stream of batches that takes a DataLoader's place."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic

from torch.utils.data import IterableDataset, get_worker_info
from typing_extensions import TypeVar

from batchwell.client.arguments import checked_integer
from batchwell.client.batch.template import snapshot
from batchwell.client.decode.options import DecodeOptions
from batchwell.client.devices import DeviceArgument, parse_device, resolve_device
from batchwell.client.epochs import state
from batchwell.client.epochs.feeder import EpochBatches, Feeder
from batchwell.client.epochs.iterator import PassIterator
from batchwell.client.epochs.loops import calling_loop
from batchwell.client.epochs.passes import IN_WORKER, PLAIN, SAME_BATCHES, TRAINING, Pass, Passes
from batchwell.client.epochs.ranks import Comparison, Ranks, job_ranks, unknown_rank
from batchwell.client.epochs.workers import WorkerLink
from batchwell.client.frameworks import checks, lightning, pytorch
from batchwell.client.frameworks.library import Callers
from batchwell.client.rows.joined import Origin
from batchwell.client.rows.sampling import Sampling
from batchwell.protocol.errors import BatchwellError, DatasetChanged
from batchwell.protocol.sampling.steps import EpochShard, LastStep

DatasetT = TypeVar("DatasetT", covariant=True, default=Any)

_PADS = {"steps": LastStep.PAD_STEPS, "batches": LastStep.PAD_BATCHES, "never": LastStep.PAD_NEVER}


class BatchStream(IterableDataset[Any], Generic[DatasetT]):
    """Batches of a dataset, an epoch a pass. Get one from `Dataset.batches`.

    Example:
        >>> stream = data.batches(256, ("x", "y"))
        >>> for epoch in range(10):
        ...     for x, y in stream:
        ...         ...
    """

    batch_sampler = None  # frameworks look here, and at `sampler`, for a `set_epoch`

    def __init__(
        self,
        dataset: DatasetT,
        remote: Origin,
        sampling: Sampling,
        batch_size: int,
        fields: Any,
        *,
        drop_last: bool,
        pad: str,
        transform: Callable[[Any], Any] | None,
        decoding: DecodeOptions,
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
        self._device = parse_device(device)
        self._feeder = Feeder(remote, sampling, snapshot(fields), transform, decoding)
        self._shards: dict[tuple[Ranks, int, int], EpochShard] = {}  # kept, since a pass may last microseconds
        self._passes = Passes()
        self._workers = WorkerLink(self._passes)
        self._comparison = Comparison(self._description, sampling, batch_size)
        self._shard()  # refuses a batch size or world size past the limits
        _streams[id(self)] = self

    def __repr__(self) -> str:
        return f"<BatchStream of {self._dataset!r}, batch size {self._batch_size}>"

    @property
    def dataset(self) -> DatasetT:
        """The dataset that this streams.

        Example:
            >>> accuracy = correct / len(stream.dataset)
        """
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The rows in a full batch, on each rank.

        Example:
            >>> learning_rate = 0.1 * stream.batch_size / 256
        """
        return self._batch_size

    @property
    def sampler(self) -> "_Sampler":
        """An object with this stream's `set_epoch`, for code that was written for a DataLoader.

        Raises:
            BatchwellError: If Accelerate's `skip_first_batches` or Ray's `prepare_data_loader` asks, since they
                need a DataLoader.

        Example:
            >>> stream.sampler.set_epoch(epoch)
        """
        checks.refuse_rebuilding()
        return _Sampler(self)

    @property
    def transport(self) -> str:
        """How batches come to this process: "cuda-ipc", "shared-memory" or "wire".

        Where the parts of a `mix` or `concat` come in different ways, it names each, with "+" between.

        Raises:
            ServerUnavailable: If no server answers within the timeout.

        Example:
            >>> assert stream.transport == "cuda-ipc"
        """
        return self._feeder.transport(resolve_device(self._device))

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch, also after a resume."""
        return self._shard().count(0)

    def __iter__(self) -> Iterator[Any]:
        """A pass over the next epoch.

        Returns:
            An iterator that outlives exceptions. If the transform raises or an image cannot be decoded, `next` goes on
            with the following batch. If waiting fails (`ServerUnavailable`, `DatasetChanged`, Ctrl-C), it tries the
            same batch again.

        Example:
            >>> for (x1, y1), (x2, y2) in zip(stream, stream):  # two epochs side by side
            ...     ...
        """
        self._workers.sync()
        return PassIterator(self._passes, self._start_pass, self._check_running_pass)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded position inside it is kept; discarding one gives a warning.

        Args:
            epoch: From 0. With the seed, it decides the order.

        Raises:
            TypeError, ValueError: If `epoch` is not an integer of 0 or more.
            BatchwellError: If the caller is Accelerate, about to shard this stream a second time.

        Example:
            >>> stream.set_epoch(3)
        """
        callers = checks.framework_callers()
        self._refuse_second_sharding(callers)  # here it stops every rank, and not only the one that reads
        lightning_epoch = lightning.resumed_epoch(callers)
        epoch = checked_integer("epoch", epoch, 0, 2**62) if lightning_epoch is None else lightning_epoch
        self._workers.sync()
        if discarded := self._passes.set_epoch(epoch, is_reentering=lightning_epoch is not None):
            warnings.warn(
                f"set_epoch({epoch}) discards the loaded state, which goes on at row {discarded.position:,} of epoch "
                f"{discarded.epoch}. To resume there, start your loop at epoch {discarded.epoch}.",
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        """Where this stream is, for a checkpoint. One rank's state serves all ranks.

        Returns:
            Plain JSON values, from which a stream goes on after the last batch of the running pass.

        Raises:
            BatchwellError: If the stream runs in a DataLoader's workers. Save a `StatefulDataLoader`'s state then.

        Example:
            >>> torch.save({"model": model.state_dict(), "data": stream.state_dict()}, "checkpoint.pt")
        """
        self._workers.sync()
        checkpoint = self._passes.checkpoint()
        if checkpoint is None:
            raise BatchwellError(
                "This stream runs in a DataLoader's workers, so this process cannot know its position. Use "
                "torchdata's StatefulDataLoader and save its state_dict(), or iterate over the stream itself."
            )
        return state.save(self._description, self._sampling, checkpoint, self._worker_shard())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state in the next pass, with any batch size, world size or transport.

        Args:
            state_dict: What `state_dict` returned, on any rank.

        Raises:
            ValueError: If the state is damaged, or is from other data or another split, seed or weights.

        Example:
            >>> stream.load_state_dict(torch.load("checkpoint.pt")["data"])
        """
        checkpoint = state.load(self._description, self._sampling, state_dict, self._worker_shard())
        self._workers.sync()
        self._passes.load(checkpoint)
        # A StatefulDataLoader restores the streams in its workers, and the trainer's stream hears nothing of it.
        self._workers.announce(checkpoint.starts[0].epoch, is_restored=True)

    def stats(self) -> dict[str, float]:
        """Totals over this process's passes.

        Returns:
            `batches`, `rows`, `seconds`, `waited_seconds`, `rows_per_second`, and `waited_share`: the part of the
            time that was spent waiting for batches.

        Example:
            >>> print(f"{stream.stats()['waited_share']:.0%} of the time went to waiting for data")
        """
        return self._feeder.meter.stats()

    def _start_pass(self, pass_: Pass) -> EpochBatches:
        callers, worker_shard = checks.framework_callers(), self._worker_shard()
        shard = worker_shard or self._shard()
        if worker_shard:
            kind = IN_WORKER
        else:
            kind = TRAINING if callers and checks.is_training_loop(callers) else PLAIN
            self._comparison.compare_data(shard)
        if self._comparison.other_data:
            raise DatasetChanged(self._comparison.other_data)
        self._refuse_second_sharding(callers)  # again, for a wrapper that hides `set_epoch`
        self._workers.sync()
        start = self._passes.start(pass_, kind, shard, calling_loop())
        self._workers.announce(start.epoch)
        if shard.worker == 0:  # one warning is enough
            checks.check_pass(callers, self, shard, start)
            if worker_shard:
                _warn(self._comparison.other_order)
                _warn(None if self._given_ranks else unknown_rank())
        return self._feeder.epoch(shard, start, resolve_device(self._device))

    def _check_running_pass(self, pass_: Pass) -> None:
        """Not done for a peek, which one rank may well take at a stream of its own."""
        if pass_.is_peek_free:
            self._workers.sync()
            _warn(SAME_BATCHES if self._passes.is_duplicate(pass_) else None)
        if pass_.kind is not IN_WORKER:
            self._comparison.compare_order(pass_.shard)
            _warn(self._comparison.other_order)

    def _shard(self, worker: int = 0, workers: int = 1) -> EpochShard:
        ranks = self._given_ranks or job_ranks()
        key = ranks, worker, workers
        if key not in self._shards:
            rows = len(self._sampling.selection)
            batch_size = min(self._batch_size, rows + 1)  # any larger one gives the same batches
            self._shards[key] = EpochShard(rows, batch_size, self._last_step, *ranks, worker, workers)
        return self._shards[key]

    def _worker_shard(self) -> EpochShard | None:
        worker = get_worker_info()
        return self._shard(worker.id, worker.num_workers) if worker else None

    def _refuse_second_sharding(self, callers: Callers) -> None:
        if callers and job_ranks().world_size > 1 and (world_size := self._shard().world_size) > 1:
            checks.refuse_second_sharding(callers, world_size)

    def _prepare_copy(self) -> None:
        if get_worker_info() is not None:
            return
        iterator, shard = pytorch.starting_iterator(), self._shard()
        self._workers.prepare_copy(iterator, shard)
        if iterator is not None:  # a worker cannot reach the other ranks
            self._comparison.compare_data(shard)
            self._comparison.compare_order(shard)

    def __getstate__(self) -> dict[str, Any]:
        self._prepare_copy()
        return self.__dict__

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        _streams[id(self)] = self


def _warn(message: str | None) -> None:
    if message:
        warnings.warn(message, stacklevel=4)  # the caller of `next`


class _Sampler:
    def __init__(self, stream: BatchStream[Any]) -> None:
        self.set_epoch = stream.set_epoch


_streams: weakref.WeakValueDictionary[int, BatchStream[Any]] = weakref.WeakValueDictionary()  # the oldest first


def _live_streams() -> list[BatchStream[Any]]:
    # Iterating over the dictionary would fail if another thread made a stream meanwhile.
    return [stream for reference in _streams.valuerefs() if (stream := reference()) is not None]


def _before_fork() -> None:
    for stream in _live_streams():
        stream._prepare_copy()


def _after_fork_in_child() -> None:
    for stream in _live_streams():
        stream._workers.forget_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
