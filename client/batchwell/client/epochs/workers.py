"""The link between a stream in the trainer and its copies in DataLoader workers.

The trainer's process counts the epochs. A worker starts from a copy of the stream, made when it was forked or pickled.
After that two things cross, through shared memory: the workers learn where each of the loader's passes starts, and the
trainer learns which epoch they are in, if they read this stream at all.
"""

import ctypes
import warnings
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from multiprocessing.sharedctypes import RawValue, reduce_ctype  # type: ignore[attr-defined]
from typing import Any

from torch.utils.data import get_worker_info

from batchwell.client.epochs.passes import (
    BATCH,
    BEHIND_WORKERS,
    DROP,
    DROPPED,
    RUNNING,
    SAME_BATCHES,
    STARTED,
    Pass,
    Passes,
    now,
)
from batchwell.client.epochs.schedule import Schedule
from batchwell.client.frameworks import pytorch
from batchwell.protocol.sampling.steps import Cursor, EpochShard


class _SharedEpochState(ctypes.Structure):
    _fields_ = (
        # Written by the trainer.
        ("pass_number", ctypes.c_int64),  # of the loader's passes, from 1
        ("early_start", ctypes.c_int64 * 2),  # as chosen at `iter(loader)`
        ("start", ctypes.c_int64 * 2),  # as chosen before the workers' first fetch
        ("is_outdated", ctypes.c_bool),  # the trainer's stream has another order than the workers' copies
        # Written by the workers.
        ("read_pass_number", ctypes.c_int64),  # the latest pass in which one of them read this stream
        ("read_epoch", ctypes.c_int64),  # the latest epoch that one read in that pass
        ("restored_pass_number", ctypes.c_int64),  # the latest pass in which one loaded a state
    )


# RawValue does this too, but too late for the pickler that is already at work, which would copy the first structure.
ForkingPickler.register(_SharedEpochState, reduce_ctype)


class WorkerLink:
    """A stream's end of the link, in the trainer or in a worker."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._groups: list[_WorkerGroup] = []
        self._trainer: _TrainerView | None = None  # for the worker that is starting, or of this one

    def __getstate__(self) -> dict[str, Any]:
        trainer = self._trainer if get_spawning_popen() else None  # an ordinary copy goes its own way
        return {**vars(self), "_groups": [], "_trainer": trainer}

    def sync(self) -> None:
        """Tell `Passes` what the other side has done. Call it before any event or question."""
        if trainer := self._own_trainer():
            trainer.receive()
        if not self._groups:
            return
        gone = [group for group in self._groups if group.watch.iterator() is None]
        for group in list(self._groups):
            group.report()
        for group in gone:  # only now, so that a report can still see the passes that ran beside it
            group.close()
            self._groups.remove(group)

    def prepare_copy(self, iterator: Any, shard: EpochShard) -> None:
        """Call before the stream is copied, with the DataLoader's iterator if the copy is for one of its workers."""
        self._trainer = None
        self.sync()
        if iterator is None:
            return
        if not self._groups or self._groups[-1].watch.iterator() is not iterator:
            self._groups.append(_WorkerGroup(self, self._passes, iterator, shard))
        self._trainer = _TrainerView(self._passes, self._groups[-1].shared)

    def forget_workers(self) -> None:
        """In a forked child, since they are its parent's."""
        for group in self._groups:
            group.close()
        self._groups = []

    def announce(self, epoch: int, *, is_restored: bool = False) -> None:
        """In a worker, tell the trainer of the epoch that it has started, or that a loaded state has put it in."""
        if trainer := self._own_trainer():
            trainer.announce(epoch, is_restored)

    def has_readers(self) -> bool:
        """Whether workers that are still there have read their copies of the stream."""
        self.sync()
        return any(group.shared.read_pass_number for group in self._groups)

    def outdate_copies(self) -> None:
        """Tell the workers that exist now that the stream has changed since it was copied for them."""
        for group in self._groups:
            group.shared.is_outdated = True

    def is_outdated_copy(self) -> bool:
        trainer = self._own_trainer()
        return trainer is not None and trainer.is_outdated

    def has_unstarted_pass(self, asking: "_WorkerGroup") -> bool:
        others = (group for group in self._groups if group is not asking)
        return self._passes.has_unstarted_pass() or any(group.watch.taken == 0 for group in others)

    def _own_trainer(self) -> "_TrainerView | None":
        return self._trainer if self._trainer and get_worker_info() else None


class _WorkerGroup:
    """The workers of one DataLoader iterator, as the trainer sees them."""

    _pass: Pass  # the loader's current one
    _taken: int  # its batches that have been reported
    _epoch: int  # that its workers were last known to be in

    def __init__(self, link: WorkerLink, passes: Passes, iterator: Any, shard: EpochShard) -> None:
        self._link, self._passes, self._shard = link, passes, shard
        self.shared: Any = RawValue(_SharedEpochState)
        self.watch = pytorch.LoaderWatch(iterator, self._restart)
        self._open_pass()

    def report(self) -> None:
        """Turn what the trainer has taken from the loader into events."""
        shared, pass_ = self.shared, self._pass
        if shared.read_pass_number != shared.pass_number:
            return
        taken = self.watch.taken
        if shared.restored_pass_number == shared.pass_number:
            taken += 2  # a restored pass is no peek
        if taken > self._taken:
            pass_.progress.time, was_running = now(), pass_.state is RUNNING
            for _ in range(min(taken - self._taken, 2)):
                self._passes.send(pass_, BATCH)
            self._taken = taken
            if pass_.state is RUNNING and not was_running and self._passes.is_duplicate(pass_):
                warnings.warn(SAME_BATCHES, stacklevel=1)
        is_used_up = taken > (1 if pass_.is_peek_free else 0)
        if is_used_up and shared.read_epoch != self._epoch:
            self._epoch = shared.read_epoch
            self._passes.follow_workers(pass_, self._epoch)

    def close(self) -> None:
        if self._pass.state is not DROPPED:
            self._passes.send(self._pass, DROP)

    def _restart(self) -> None:
        self._link.sync()
        self.close()
        self._open_pass()

    def _open_pass(self) -> None:
        # If an earlier iterator has given no batch yet, it may be the first half of a `zip`, or never be used. That
        # shows only when this one is asked for a batch, so its workers must not fetch ahead until then.
        if self._link.has_unstarted_pass(self):
            self.watch.hold_back(self._start_late)
        self._pass, self._taken = self._passes.open(self), 0
        self._start()
        self.shared.early_start[:] = self._pass.start
        self.shared.pass_number += 1

    def _start_late(self) -> None:
        self._link.sync()
        if self._pass.state is STARTED:
            self._start()

    def _start(self) -> None:
        start = self._passes.start(self._pass, BEHIND_WORKERS, self._shard)
        self.shared.start[:], self._epoch = start, start.epoch


class _TrainerView:
    """The trainer, as one worker sees it."""

    def __init__(self, passes: Passes, shared: Any) -> None:
        self._passes, self._shared = passes, shared
        self._pass_number = 1
        self._fetcher: Any = None
        self._schedule: Schedule | None = None  # the last that came from the trainer
        self._start = Cursor(*shared.early_start)
        self._is_following = True  # until this worker starts the pass, or chooses its own start

    @property
    def is_outdated(self) -> bool:
        return bool(self._shared.is_outdated)

    def receive(self) -> None:
        shared, fetcher = self._shared, pytorch.current_fetcher()
        if self._schedule is None:
            self._passes.forget_passes()
            self._schedule = self._passes.schedule
        # The number alone would not do: a worker that is still on an abandoned pass can see the next one early.
        number = shared.pass_number
        is_new_pass = number != self._pass_number if fetcher is None else fetcher.object is not self._fetcher
        if fetcher is not None:
            self._fetcher = fetcher.object
        # Outside a fetch, the trainer may be choosing the start at this moment, and all workers must see the same.
        start = Cursor(*(shared.start if fetcher and fetcher.is_fetching else shared.early_start))
        if is_new_pass and number > 1:
            self._pass_number, self._is_following = number, True
            self._follow(start)
        elif self._is_following and self._schedule is self._passes.schedule and start != self._start:
            self._follow(start)

    def announce(self, epoch: int, is_restored: bool) -> None:
        shared, self._is_following = self._shared, False
        if is_restored:
            shared.restored_pass_number = self._pass_number
        if (self._pass_number, epoch) > (shared.read_pass_number, shared.read_epoch):
            shared.read_epoch = epoch
            shared.read_pass_number = self._pass_number

    def _follow(self, start: Cursor) -> None:
        self._passes.restart_at(start)
        self._start, self._schedule = start, self._passes.schedule
