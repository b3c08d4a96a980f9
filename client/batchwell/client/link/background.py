"""The client's threads. They exist only while there is work, so nothing has to close them."""

import atexit
import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from batchwell.client.link import channels

T = TypeVar("T")

_IDLE_SECONDS = 0.25


class _Pool:
    """Runs every task at once, on an idle thread or a new one."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0  # threads that no queued task is counting on
        self._threads: set[threading.Thread] = set()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._idle:
                self._idle -= 1
            else:
                thread = threading.Thread(target=self._work, name="batchwell", daemon=True)
                thread.start()
                self._threads.add(thread)
            self._tasks.put((future, task))
        return future

    def join(self) -> None:
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join()

    def _work(self) -> None:
        # Waking this thread must not preempt the trainer's. It keeps its full share of the cores.
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        while True:
            try:
                self._run(*self._tasks.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._idle:
                        self._idle -= 1
                        self._threads.remove(threading.current_thread())
                        return

    def _run(self, future: Future[T], task: Callable[[], T]) -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._idle += 1


_pool = _Pool()


def submit(task: Callable[[], T]) -> Future[T]:
    return _pool.submit(task)


def ahead(tasks: Iterable[Callable[[], T]], depth: int) -> Iterator[T]:
    """The tasks' results in order, with the next `depth` tasks under way while the caller uses each."""
    pool = _pool
    pending: deque[Future[T]] = deque()

    def oldest() -> T:
        if pool is not _pool:
            raise channels.Interrupted("this process was forked, and its threads stayed behind")
        return pending.popleft().result()

    for task in tasks:
        pending.append(submit(task))
        if len(pending) > depth:
            yield oldest()
    while pending:
        yield oldest()


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


@atexit.register
def _stop() -> None:
    # A daemon thread that is inside torch or gRPC when the interpreter ends would abort the process.
    with channels.refusing_calls():
        _pool.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
