import os
import re
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
import torch

from batchwell.client import ROW, Field, connect
from tests.conftest import ROOT
from tests.support import BATCHWELL, ServerProcess


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_demo_trains_two_models_in_two_processes():
    pattern = r"pid (\d+) +accuracy +([\d.]+)% .* [\d,]+ samples/s +(?:shared-memory|cuda-ipc)"
    (pid, accuracy), (other_pid, other_accuracy) = re.findall(pattern, output_of(*BATCHWELL, "demo"))
    assert pid != other_pid
    assert min(float(accuracy), float(other_accuracy)) > 90


def test_the_mnist_example_learns_from_the_idx_files(corpus):
    images, labels = corpus / "idx/t10k-images-idx3-ubyte.gz", corpus / "idx/t10k-labels-idx1-ubyte.gz"
    with ServerProcess(f"mnist/x={images}", f"mnist/y={labels}") as server:
        output = output_of(sys.executable, ROOT / "examples/mnist.py", server.address)
    assert float(re.findall(r"accuracy ([\d.]+)% on 2,000 held-out", output)[-1]) > 95


@pytest.fixture(scope="module")
def cardio(corpus):
    with ServerProcess(
        f"mat={corpus}/mat5/cardio.mat", f"npz={corpus}/numpy/6_cardio.npz", "--device", "cpu"
    ) as server:
        yield server.address


@pytest.mark.parametrize("name", ["mat", "npz"])
def test_cardio_streams_the_values_that_scipy_reads(corpus, cardio, name, transport):
    reference = scipy.io.loadmat(corpus / "mat5/cardio.mat")
    stream = connect(cardio, name, transport=transport).batches(
        100, (Field("X", torch.float64), "y", ROW), device="cpu"
    )
    x, y, rows = (torch.cat(column).numpy() for column in zip(*stream, strict=True))
    assert sorted(rows) == list(range(1831))
    assert np.array_equal(x, reference["X"][rows])
    assert np.array_equal(y.ravel(), reference["y"][rows, 0])
