import contextlib
import json
import signal

import numpy as np

from batchwell.client import ROW, connect
from tests.support import ServerProcess, numbered, start_python

ROWS = 200_000
TRAINER = """
    import json, sys, torch
    from batchwell.client import ROW, connect

    address, transport, batch_size, seed = sys.argv[1:]
    stream = connect(address, transport=transport).batches(int(batch_size), ("x", ROW), seed=int(seed), device="cpu")
    seen = []
    for x, rows in stream:
        assert torch.equal(x[:, 1], rows * 4.0 + 1)
        seen += rows.tolist()
        if len(seen) == len(rows):
            print(stream.transport)
            input()
    print(json.dumps(seen))
"""


def test_trainers_do_not_notice_one_that_joins_late_stops_or_is_killed(tmp_path):
    np.savez(tmp_path / "data.npz", **numbered(ROWS))
    with ServerProcess(tmp_path / "data.npz", "--device", "cpu") as server, contextlib.ExitStack() as stack:

        def start(transport, batch_size, seed):
            return stack.enter_context(start_python(TRAINER, server.address, transport, batch_size, seed))

        def check_epoch(trainer, seed):
            stdout, stderr = trainer.communicate("\n", timeout=120)
            assert (trainer.returncode, stderr) == (0, "")
            expected = connect(server.address).batches(ROWS, ROW, seed=seed)
            assert json.loads(stdout.splitlines()[-1]) == next(iter(expected)).tolist()

        steady, stopped, killed = start("auto", 100, 1), start("wire", 64, 2), start("auto", 7, 3)
        transports = [each.stdout.readline().strip() for each in (steady, stopped, killed)]
        assert transports == ["shared-memory", "wire", "shared-memory"]
        stopped.send_signal(signal.SIGSTOP)
        killed.kill()
        late = start("auto", 999, 4)
        check_epoch(steady, 1)
        check_epoch(late, 4)
        stopped.send_signal(signal.SIGCONT)
        check_epoch(stopped, 2)
