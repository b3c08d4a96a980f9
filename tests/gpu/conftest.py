"""The checks that need an NVIDIA GPU: `pytest -m gpu`. Some weigh the card's free memory, so run them alone."""

import pytest

from tests.gpu.support import Way, write_datasets
from tests.support import ServerProcess


@pytest.fixture(scope="session", autouse=True)
def card():
    import torch

    if not torch.cuda.is_available():
        pytest.skip(f"needs an NVIDIA GPU, and torch {torch.__version__} sees none")


@pytest.fixture(scope="session")
def files(card, tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def on_gpu(files):
    """The address of a server with the datasets "numbered" and "types" on cuda:0."""
    with ServerProcess(*files, "--device", "cuda:0") as server:
        yield server.address


@pytest.fixture(scope="session", params=["cuda-ipc", "wire from a GPU", "shared-memory", "disk", "wire"])
def way(request, files, tmp_path_factory):
    """Each way to a trainer's GPU."""
    name = request.param
    transport = "wire" if "wire" in name else "shared"
    reported = {"disk": "shared-memory", "wire from a GPU": "wire"}.get(name, name)
    if name in ("cuda-ipc", "wire from a GPU"):
        yield Way(request.getfixturevalue("on_gpu"), transport, reported)
        return
    place = ["disk", "--cache-dir", tmp_path_factory.mktemp("cache")] if name == "disk" else ["cpu"]
    with ServerProcess(*files, "--device", *place) as server:
        yield Way(server.address, transport, reported)
