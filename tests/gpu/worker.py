"""A process of its own for test code, since a driver cannot be unloaded and CUDA reads its settings once."""

import functools
import importlib
import inspect
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from batchwell.client.link import background
from tests.support import eventually


class Worker:
    def __init__(self, variables=(), initializer=None):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer)
        with mock.patch.dict(os.environ, variables):
            self._pid = self._pool.submit(os.getpid)  # starts it

    @property
    def pid(self):
        return self._pid.result()

    def start(self, function, *arguments, **keywords):
        return self._pool.submit(function, *arguments, **keywords)

    def run(self, function, *arguments, **keywords):
        return self.start(function, *arguments, **keywords).result(timeout=200)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if error[0] is not None:
            for process in self._pool._processes.values():
                process.kill()
        self._pool.shutdown()


def in_worker(test):
    """Run a test's body in the `worker` fixture's process. What it does to os.environ is undone."""

    @functools.wraps(test)
    def outside(worker, **arguments):
        worker.run(_inside, test.__module__, test.__name__, arguments)

    names = ["worker", *inspect.signature(test).parameters]
    outside.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    )
    return outside


def _inside(module, name, arguments):
    with mock.patch.dict(os.environ):
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        except BaseException:  # pytest's own failures cannot be pickled
            failure = traceback.format_exc()
        else:
            return
        finally:  # a stream reads ahead, and the driver aborts if its GPU is taken away meanwhile
            eventually(_background_is_idle)
    raise AssertionError(failure)


def _background_is_idle():
    pool = background._pool
    return not pool._queue and len(pool._idle) == len(pool._workers)
