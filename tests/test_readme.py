import re
import subprocess

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from tests.conftest import ROOT
from tests.markdown import Reader, code_blocks, commands
from tests.support import BATCHWELL, ServerProcess

OWN_SERVER = "Run a server yourself"


def test_the_opening_examples_run_as_written(here, own_server):
    def my_dataset(folder):
        return TensorDataset(torch.ones(100, 2), torch.arange(100))

    seen = []
    page = Reader("README.md", MyDataset=my_dataset, train_step=lambda x, y: seen.append((x.shape[1:], y.tolist())))
    page.run("Batchwell")
    assert sorted(row for _, rows in seen for row in rows) == sorted([*range(100)] * 10)
    assert seen[0] != seen[2]  # each epoch has its own order

    seen.clear()
    for row in range(10):
        (here / f"photos/{row % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (30 + row, 40)).save(f"photos/{row % 2}/{row}.jpg")
    page.run("Use it", 0)
    assert [(shape, len(labels)) for shape, labels in seen] == [((3, 224, 224), 9)]

    for token, name in enumerate(("web", "code")):
        (here / name).mkdir()
        pq.write_table(pa.table({"tokens": [[token] * 1500, [token] * 548] * 5}), f"{name}/0.parquet")
    packs = []
    page.run("Use it", 1, train_step=lambda tokens, positions: packs.extend(tokens.tolist()))
    assert sorted(packs) == [[0] * 2048] * 7 + [[1] * 2048] * 3


def test_a_server_of_ones_own_and_its_trainer_run_as_written(here):
    with h5py.File("train.h5", "w") as file:
        file["x"], file["y"] = np.full((1000, 3, 4, 4), 255, np.uint8), np.arange(1000)
    inspect, serve = (words[1:] for words in commands("README.md", OWN_SERVER) if words[0] == "batchwell")
    assert "connect(" in subprocess.check_output([*BATCHWELL, *inspect], text=True)

    seen = []

    def train_step(x, y):
        assert torch.equal(x, torch.ones_like(x, dtype=torch.float32))
        seen.extend(y.tolist())

    (trainer,) = code_blocks("README.md", OWN_SERVER)
    with ServerProcess(*serve[1:]) as server:
        exec(trainer.replace("localhost:50051", server.address), {"train_step": train_step})
    assert len(seen) == len(set(seen)) == 800

    embedded = Reader("docs/server.md", x=np.zeros((1000, 3)), y=np.arange(1000)).run("From Python")
    assert embedded.data.fields["x"].shape == (3, 4, 4)


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                anchors = [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
    assert {f"docs/{page.name}" for page in pages[1:]} <= set(re.findall(r"docs/[\w-]+\.md", pages[0].read_text()))
