"""Forks, abandoned passes and exit. Most run in a process of their own, whose threads and descriptors are known."""

import weakref

from batchwell.client.link.channels import Interrupted
from batchwell.client.link.outage import Outage
from tests.support import run_python

FORKS = """
    import grpc  # first, so that nothing of ours can have set its fork support

    import gc, itertools, os, signal, sys, threading
    import torch
    from batchwell.client import connect

    torch.set_num_threads(1)
    datasets = [connect(sys.argv[1], "large", transport=transport) for transport in ("shared", "wire")]
    stop, epochs = threading.Event(), []

    def keep_busy(data):
        stream = data.subset(slice(20_000)).batches(2000, ("x", "y"))
        while not stop.is_set():
            epochs.append(sum(int(y.sum()) for _, y in stream))

    threads = [threading.Thread(target=keep_busy, args=(data,)) for data in datasets]
    for thread in threads:
        thread.start()
    probes = [data.subset(slice(7, 10)).batches(3, "y", shuffle=False) for data in datasets]
    gc.freeze()  # or every child copies the parent's pages
    statuses = []
    for probe in itertools.islice(itertools.cycle(probes), int(sys.argv[2])):
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(next(iter(probe)).tolist() != [7, 8, 9])
        statuses.append(os.waitpid(child, 0)[1])
        if statuses[-1]:
            break
    stop.set()
    for thread in threads:
        thread.join()
    assert not any(statuses), statuses
    assert len(epochs) > 2 and set(epochs) == {sum(range(20_000))}
"""


def test_200_forks_during_busy_streams(address):
    assert run_python(FORKS, address, 200).stderr == ""


ABANDONED = """
    import gc, os, sys, threading
    from batchwell.client import connect
    from batchwell.client.link import channels
    from tests.support import eventually
    from tests.client.model import ignore_torchs_advice, loader_of

    ignore_torchs_advice()
    gc.disable()  # so nothing may wait for the collector

    def abandon(data, times):
        kept = data.batches(16)
        for _ in range(times):
            next(iter(kept))
            next(iter(data.batches(16)))

    def threads():
        return sorted(thread.name for thread in threading.enumerate() if thread.name.startswith("batchwell"))

    def descriptors_at_rest():
        eventually(lambda: "batchwell" not in threads() and channels.is_idle())
        return len(os.listdir("/proc/self/fd"))

    for transport in ("shared", "wire"):
        data = connect(sys.argv[1], "large", transport=transport)
        stream = data.batches(16)
        next(iter(loader_of(stream, 1)))
        abandon(data, 1)
        before = descriptors_at_rest()
        for persists in (False, True) * 2:
            next(iter(loader_of(stream, 2, persistent_workers=persists)))
        abandon(data, 10)
        eventually(lambda: descriptors_at_rest() <= before)
        del data, stream
        eventually(lambda: not threads())

    # These are at work when the interpreter ends.
    open_passes = [iter(connect(sys.argv[1], "large", transport=each).batches(16)) for each in ("shared", "wire")]
    for batches in open_passes:
        next(batches)
"""


def test_abandoned_passes_leave_nothing_behind(address):
    assert run_python(ABANDONED, address).stderr == ""


def test_a_kept_log_record_of_a_wait_holds_nothing_of_the_callers(caplog, without_collector):
    failures = ["lost"]

    def attempt():
        if failures:
            raise Interrupted(failures.pop())

    def wait_while_holding(dataset):
        Outage(5).retry(attempt, lambda cause, outage: outage.wait(cause))
        return weakref.ref(dataset)

    reference = wait_while_holding(set())
    assert reference() is None
    assert caplog.messages == ["Batchwell is waiting up to 5 s for a server: lost"]
