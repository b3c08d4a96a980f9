"""A release from before parts must not take one for the whole dataset."""

import numpy as np

from tests.releases import history
from tests.support import ServerProcess, run_python

TRAINER = """
import sys
from batchwell.client import connect

try:
    connect(sys.argv[1])
except Exception as error:
    print(error)
"""


def test_a_released_client_is_told_to_upgrade(here):
    np.save("d.npy", np.arange(10))
    release = history.install("0.1.0", here / "site")
    with ServerProcess("d.npy", "--device", "cpu", "--part", "1/2") as server:
        refusal = run_python(TRAINER, server.address, env=release).stdout
    assert "holds only part 1/2 of 'd', and this client cannot join parts. Install the server's release" in refusal
