"""Ctrl-C may land anywhere, and hangs nothing, then or later. A script that hangs prints its stacks and fails."""

from tests.support import run_python

POOL = """
    import threading
    from batchwell.client.link import background
    from tests.client.link.interrupting import interrupt_at, places
    from tests.support import eventually

    def work():
        # Each task needs the other, so neither may wait in the queue.
        barrier = threading.Barrier(2)
        assert sorted(background.ahead([barrier.wait, barrier.wait], 1)) == [0, 1]

    def victim():
        assert list(background.ahead([int] * 6, 3)) == [0] * 6

    hits = []
    for idle_seconds in (0, 0.25):  # so that tasks start new threads, and then wake idle ones
        background._IDLE_SECONDS = idle_seconds
        for place in places(victim, event="opcode"):
            with interrupt_at(place, event="opcode") as hit:
                victim()
            hits += hit
            work()
    assert len(hits) > 200, len(hits)
    eventually(lambda: threading.active_count() == 1)
"""


def test_background_work_goes_on_after_an_interrupt_at_any_instruction():
    run_python(POOL)


TRAINING = """
    import faulthandler, os, random, signal, sys
    import torch
    from batchwell.client import connect
    from tests.client.link.interrupting import HANG_SECONDS, interrupt_at, places

    torch.set_num_threads(1)
    sys.unraisablehook = lambda _: None  # an interrupt inside a finalizer

    def open_dataset():
        return connect(sys.argv[1], "small", transport=sys.argv[2]).subset([5, 3, 8, 1])

    def train():
        assert [y.tolist() for y in stream] == [[5, 3], [8, 1]]
        assert data.read("y", device="cpu").tolist() == [5, 3, 8, 1]

    def interrupt_everywhere(action, then, folder):
        action()
        hits = []
        for place in places(action):
            if any(part in place[0] for part in (folder, "/grpc/", "threading.py", "queue.py", "/concurrent/")):
                with interrupt_at(place) as hit:
                    action()
                hits += hit
                then()
        assert len(hits) > 50, len(hits)

    interrupt_everywhere(open_dataset, open_dataset, "/link/")
    data = open_dataset()
    stream = data.batches(2, "y", shuffle=False, device="cpu")
    interrupt_everywhere(train, train, "/batchwell/client/")

    def interrupt(*_):
        signals.append(None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    chance = random.Random(0)
    for _ in range(100):
        signals = []
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 0.005))
            while not signals:
                train()
        except KeyboardInterrupt:
            pass
    train()
    if not os.fork():
        os._exit(0)
    os.wait()
"""


def test_a_trainer_goes_on_after_an_interrupt_at_any_line_and_after_real_signals(address, transport):
    run_python(TRAINING, address, transport)


FORKING = """
    import os, signal, sys
    from batchwell.client.link.endpoint import Endpoint
    from tests.client.link.interrupting import interrupt_at, places

    sys.unraisablehook = lambda _: None  # an interrupt inside a hook
    signals, statuses = [], []
    signal.signal(signal.SIGINT, lambda *_: signals.append(None))
    endpoint = Endpoint(sys.argv[1])

    def fork():
        if not os.fork():
            sys.settrace(None)
            signal.alarm(60)
            os._exit(len(endpoint.list_datasets().datasets))

    def check():
        assert os.waitstatus_to_exitcode(os.wait()[1]) == len(endpoint.list_datasets().datasets) == 2

    endpoint.list_datasets()
    ours = [place for place in places(fork) if "/link/" in place[0]]
    check()
    hits = []
    for place in ours:
        with interrupt_at(place) as hit:
            fork()
        hits += hit
        check()
    assert len(hits) > 15, len(hits)
    assert signals, "an interrupt during a fork must be sent again after it"
"""


def test_parent_and_child_go_on_after_an_interrupt_at_any_line_of_a_fork(address):
    run_python(FORKING, address)


EXITING = """
    import sys
    from batchwell.client.link import background
    from batchwell.client.link.endpoint import Endpoint
    from batchwell.client.link.remote import Remote
    from tests.client.link.interrupting import interrupt_at, places

    background._EXIT_SECONDS = 0.02
    remote = Remote([Endpoint(sys.argv[1])], "small", "wire", None)
    hits = []
    for place in places(background._stop):
        with interrupt_at(place) as hit:
            background._stop()
        hits += hit
        assert remote.retry(Endpoint(sys.argv[1]).list_datasets).datasets  # as an exit hook that runs later may
    assert len(hits) > 15, len(hits)
"""


def test_the_exit_hook_may_be_interrupted_at_any_line(address):
    run_python(EXITING, address)
