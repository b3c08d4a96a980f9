"""Which epoch each pass over a stream is, in the trainer and in its DataLoader's workers.

The trainer's process owns the count. A worker starts from a copy made when it was forked or pickled, which is the
same for all of a DataLoader's workers because none gets work until all have started. Two things cross afterwards,
through a little shared memory: the trainer's `set_epoch` and loaded states reach persistent workers, and the
workers tell the trainer which epoch they have used. Each decision of the trainer's has a number, so that a late
word from the workers of an earlier one is ignored.
"""

import ctypes
import os
import warnings
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any

from torch.utils.data import get_worker_info

from batchwell.protocol.steps import Cursor


class _Ledger(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("decision", "epoch", "position", "workers_decision", "workers_epoch")
    )


class Passes:
    def __init__(self) -> None:
        self.next = Cursor(0, 0)  # where the next pass starts
        self.reached = Cursor(0, 0)  # after the last batch handed over: what a saved state holds
        self.is_loaded = False  # `next` comes from a saved state
        self.is_behind_workers = False  # the last pass ran in workers, so `reached` is unknown
        self.decision = 1
        self._owner: int | None = None  # the process that shares the ledger with its workers
        self._ledger: Any = None
        self._has_begun_in_worker = False

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:  # an ordinary copy goes its own way
            return {**self.__dict__, "_owner": None, "_ledger": None}
        return self.__dict__

    def set_epoch(self, epoch: int) -> None:
        self.hear_workers()
        if self.is_loaded and self.next.epoch == epoch:
            return
        if self.is_loaded and self.next != (0, 0):
            warnings.warn(
                f"set_epoch({epoch}) discards the loaded state, which goes on at row {self.next.position:,} of epoch "
                f"{self.next.epoch}. To resume there, start your loop at epoch {self.next.epoch}.",
                stacklevel=3,
            )
        self.reached = Cursor(epoch, 0)
        self._decide(self.reached)

    def load(self, cursor: Cursor) -> None:
        self.reached = cursor
        self._decide(cursor, is_loaded=True)

    def use_up(self, epoch: int, decision: int) -> None:
        """Unless the trainer has decided otherwise since that pass began, the next one is the following epoch."""
        if decision == self.decision:
            self._decide(Cursor(epoch + 1, 0))

    def _decide(self, cursor: Cursor, *, is_loaded: bool = False) -> None:
        self.next, self.is_loaded, self.is_behind_workers = cursor, is_loaded, False
        if not self._is_in_worker:
            self.decision += 1
            self._publish()

    # The trainer's side.

    def begin_in_trainer(self) -> tuple[Cursor, int]:
        """Where this pass starts, and the number of the decision that it follows."""
        self.hear_workers()
        if self.is_behind_workers:
            self._decide(self.next)
        return self.next, self.decision

    def prepare_for_workers(self) -> None:
        """Call before this is copied into another process."""
        self.hear_workers()
        if self._owner != os.getpid():  # a rank that inherited the stream must not share its siblings' ledger
            self._owner, self._ledger = os.getpid(), RawValue(_Ledger)
            self._publish()

    def hear_workers(self) -> None:
        if self._owner == os.getpid() and self._ledger.workers_decision == self.decision:
            self.next = Cursor(self._ledger.workers_epoch + 1, 0)
            self.is_loaded, self.is_behind_workers = False, True

    def _publish(self) -> None:
        if self._owner == os.getpid():
            self._ledger.epoch, self._ledger.position = self.next
            self._ledger.decision = self.decision

    # A worker's side.

    def begin_in_worker(self) -> Cursor:
        """Where this pass starts. The trainer is inside `iter(loader)` now, so all workers read the same."""
        if self._has_begun_in_worker and self._ledger is not None and self._ledger.decision != self.decision:
            self.decision, self.next = self._ledger.decision, Cursor(self._ledger.epoch, self._ledger.position)
        self._has_begun_in_worker = True
        start = self.reached = self.next
        self.next, self.is_loaded = Cursor(start.epoch + 1, 0), False
        return start

    def tell_trainer(self, epoch: int) -> None:
        """Not before a worker is given work, since the trainer may still be starting the others."""
        ledger = self._ledger
        if ledger is not None and (self.decision, epoch) > (ledger.workers_decision, ledger.workers_epoch):
            ledger.workers_epoch = epoch
            ledger.workers_decision = self.decision

    @property
    def _is_in_worker(self) -> bool:
        return get_worker_info() is not None
