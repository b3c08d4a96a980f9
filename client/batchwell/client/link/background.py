"""The client's worker threads. They start when there is work and end when idle, so nothing has to close them.

A caller holds no lock that another thread needs, so Ctrl-C may interrupt it anywhere: see threads.py.
"""

import atexit
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from batchwell.client.link import channels, threads

T = TypeVar("T")

_IDLE_SECONDS = 0.25
_EXIT_SECONDS = 5.0
# A signal that arrives just before a wait, or on another thread, is handled only when the wait ends.
_SIGNAL_CHECK_SECONDS = 0.5


class Task(Generic[T]):
    """A function that runs in the background, and its result."""

    __slots__ = ("_error", "_finished", "_function", "_is_done", "_pool", "_value")
    _value: T

    def __init__(self, function: Callable[[], T], pool: "_Pool") -> None:
        self._function = function
        self._pool = pool
        self._error: BaseException | None = None
        self._is_done = False
        self._finished = threading.Lock()  # only wakes the waiter: `_is_done` is what counts
        self._finished.acquire()

    def done(self) -> bool:
        return self._is_done

    def wait(self) -> None:
        """Raises Interrupted in a forked child, where the parent's unfinished tasks never end."""
        while not self._is_done:
            if self._pool is not _pool:
                raise _forked()
            self._finished.acquire(True, _SIGNAL_CHECK_SECONDS)

    def result(self) -> T:
        """Wait for the function, and return its result or raise its error."""
        self.wait()
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            del self  # the traceback keeps this frame, and a cycle would keep a mapping alive

    def _run(self) -> None:
        try:
            self._value = self._function()
        except BaseException as error:
            self._error = error
        del self._function
        self._is_done = True
        self._finished.release()
        del self  # as in `result`


class _Pool:
    """Runs every task at once, on an idle thread or a new one."""

    def __init__(self) -> None:
        self._queue: deque[Task[Any]] = deque()
        self._idle: deque[threading.Lock] = deque()  # releasing one wakes its thread
        self._workers: set[int] = set()
        self._is_stopping = False

    def submit(self, function: Callable[[], T]) -> Task[T]:
        task = Task(function, self)
        self._queue.append(task)
        if self._is_stopping:  # a later exit hook is reading data, and nothing would wait for a new thread
            self._run_queued()
        elif not self._wake_one():
            try:
                threads.start("batchwell", self._work)
            except RuntimeError:  # at the limit on threads, or at exit from Python 3.12 on
                self._run_queued()
        return task

    def stop(self, seconds: float) -> None:
        """Tell the threads to end once the queue is empty, and wait for them for at most `seconds`."""
        self._is_stopping = True
        while self._wake_one():
            pass
        threads.wait_until(lambda: not self._queue and not self._workers, seconds)

    def _wake_one(self) -> bool:
        try:
            self._idle.pop().release()  # the latest, so that spare threads time out
        except IndexError:
            return False
        return True

    def _work(self) -> None:
        # Waking this thread must not preempt the trainer's. It keeps its full share of the cores.
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._workers.add(threading.get_ident())
        self._run_queued()
        while self._wait_for_work():
            self._run_queued()
        self._workers.remove(threading.get_ident())

    def _run_queued(self) -> None:
        """Run every queued task, since an interrupted `submit` may have queued one and woken nobody."""
        try:
            while self._queue:
                self._queue.popleft()._run()
        except IndexError:  # another thread took the last one
            pass

    def _wait_for_work(self) -> bool:
        """Return False if this thread should end."""
        wakeup = threading.Lock()
        wakeup.acquire()
        self._idle.append(wakeup)
        if not self._is_stopping and wakeup.acquire(True, _IDLE_SECONDS):
            return True
        try:
            self._idle.remove(wakeup)
        except ValueError:  # `submit` chose this thread just now
            return True
        return False


_pool = _Pool()


class Queue:
    """Runs tasks in order, on at most so many of the pool's threads. After Ctrl-C in `submit`, take a new one."""

    def __init__(self, thread_count: int) -> None:
        self._pool = _pool
        self._tasks: deque[Task[Any]] = deque()
        self._permits = deque([True] * thread_count)  # a thread takes one to run tasks
        self._is_closed = False
        self._was_stopping = _pool._is_stopping  # an exit hook may still read data

    def submit(self, function: Callable[[], T]) -> Task[T]:
        """The task raises Interrupted if the queue is closed, or the process begins to exit, before its turn."""

        def run() -> T:
            if self._is_closed or self._pool._is_stopping != self._was_stopping:
                raise channels.Interrupted("its work was cancelled")
            return function()

        if self._pool is not _pool:
            raise _forked()
        task = Task(run, self._pool)
        self._tasks.append(task)
        if self._take_permit():
            self._pool.submit(self._work)
        return task

    def close(self) -> None:
        self._is_closed = True

    def _work(self) -> None:
        while True:
            with contextlib.suppress(IndexError):
                while True:
                    self._tasks.popleft()._run()
            self._permits.append(True)
            if not (self._tasks and self._take_permit()):  # a task may have come while no permit was free
                return

    def _take_permit(self) -> bool:
        try:
            return self._permits.pop()
        except IndexError:
            return False


def submit(task: Callable[[], T]) -> Task[T]:
    """Start a function in the background."""
    return _pool.submit(task)


def all_at_once(functions: Iterable[Callable[[], T]]) -> list[T]:
    """Their results. All have ended when the first error is raised, so that a retry never overlaps them."""
    tasks = list(map(submit, functions))
    try:
        for index in range(len(tasks)):
            tasks[index].wait()
        return list(map(Task.result, tasks))
    finally:
        del tasks  # as in `Task.result`


def ahead(tasks: Iterable[Callable[[], T]], depth: int) -> Iterator[T]:
    """The tasks' results in order, with the next `depth` tasks under way while the caller uses each.

    Raises Interrupted in a forked child.
    """
    pool = _pool
    pending: deque[Task[T]] = deque()
    for task in tasks:
        if pool is not _pool:
            raise _forked()
        pending.append(pool.submit(task))
        if len(pending) > depth:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _forked() -> Exception:
    return channels.Interrupted("this process was forked, and its threads stayed behind")


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


@atexit.register
def _stop() -> None:
    """A daemon thread that is inside torch or gRPC when the interpreter ends would abort the process."""
    channels.refuse_calls(_EXIT_SECONDS)
    submit(channels.close_all)
    _pool.stop(_EXIT_SECONDS)
    channels.refuse_calls(0)  # a later exit hook may still read data


threads.at_fork(after_in_child=_forget_threads)
