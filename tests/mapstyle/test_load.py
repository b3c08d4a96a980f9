"""Map-style datasets through `load`: the manual's examples, Hugging Face's datasets, and a script that is run again."""

import importlib
import os
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import batchwell as bw
from tests.local.support import OwnServer
from tests.mapstyle.support import Samples, assert_same_batch, spec_of
from tests.markdown import Reader
from tests.support import run_python

PAGE = "docs/from-a-dataloader.md"

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module", autouse=True)
def one_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, OwnServer(tmp_path_factory.mktemp("sockets"), patch):
        yield


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hugging-face")))
        for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
            patch.setenv(name, "1")
        yield importlib.import_module("datasets")


def by_label(batch, key="label"):
    order = batch[key].argsort()
    return {name: values[order] for name, values in batch.items()}


def test_the_manuals_class_and_its_augmentation(here):
    paths = [f"{row}.npy" for row in range(20)]
    for row, path in enumerate(paths):
        np.save(path, np.random.default_rng(row).random((4, 4), np.float32))
    page, heading = Reader(PAGE, bw=bw, paths=paths, labels=list(range(20))), "A class of your own"
    page.run(heading, 0)
    (before,), (after,) = (page.run(heading, block).loader for block in (1, 2))
    assert_same_batch(by_label(after), by_label(before))

    noisy = page.run("Where random augmentation goes").loader
    (first,), (second,) = noisy, noisy
    for other in (before, second):
        assert 0 < (by_label(first)["scan"] - by_label(other)["scan"]).std() < 0.2


def test_the_manuals_hugging_face_dataset(datasets):
    tokenized = datasets.Dataset.from_dict({"input_ids": [[7] * (1 + i % 5) for i in range(20)], "label": range(20)})
    page = Reader(PAGE, bw=bw, torch=torch, tokenized=tokenized)
    (before,), (after,) = (page.run("A Hugging Face dataset", block).loader for block in (0, 1))
    assert_same_batch(by_label(after, "labels"), by_label(before, "labels"))


def test_hugging_face_formats_collate_as_in_a_data_loader(datasets, tmp_path):
    columns = {"text": list("abcdef"), "ids": [[i, 1] for i in range(6)], "meta": [{"w": i / 2} for i in range(6)]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved")
    saved = datasets.load_from_disk(str(tmp_path / "saved"))
    upper = saved.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    for dataset in (saved, saved.with_format("torch"), saved.select([4, 1]), upper):
        assert_same_batch(bw.load(dataset).read(), next(iter(DataLoader(dataset, 6))))

    pictures = datasets.Dataset.from_dict({"image": [Image.new("L", (2, 1), 255), Image.new("L", (1, 1), 255)]})
    assert bw.load(pictures).read()["image"].tolist() == [[[[1, 1]]], [[[1, 0]]]]


def test_one_changed_row_of_a_hugging_face_dataset_is_noticed(datasets):
    def options(labels, rows):
        return spec_of(datasets.Dataset.from_dict({"label": labels}).select(rows), workers=0).options

    zeros, rows = [0] * 301, list(range(300))
    assert options(zeros, rows) == options(zeros, rows)
    assert options(zeros, rows) != options([int(row == 77) for row in range(301)], rows)
    assert options(zeros, rows) != options(zeros, [300 if row == 77 else row for row in rows])


def test_hugging_face_splits_and_streams_are_refused(datasets):
    dataset = datasets.Dataset.from_dict({"x": [1]})
    with pytest.raises(ValueError, match=re.escape("has the splits ['train']")):
        bw.load(datasets.DatasetDict(train=dataset))
    with pytest.raises(ValueError, match="is an IterableDataset"):
        bw.load(dataset.to_iterable_dataset())


def test_a_dataset_that_wraps_a_loaded_one_follows_its_rows():
    def wrapped(labels, rows):
        inner = bw.load({"y": labels}, device="cpu").subset(rows)
        return bw.load(Samples(lambda index: inner[index]["y"], 300), device="cpu", workers=0).read("data").tolist()

    plain, changed = list(range(300)), [*range(77), 0, *range(78, 300)]
    assert wrapped(plain, plain) == plain
    assert wrapped(changed, plain) == wrapped(plain, changed) == changed


def test_a_failed_load_leaves_the_other_datasets_alone():
    held = bw.load(Samples(lambda index: index))
    with pytest.raises(bw.BatchwellError, match="sample 77 raised ZeroDivisionError"):
        bw.load(Samples(lambda index: 1 / (index - 77), 300))
    assert held.read().tolist() == list(range(40))


SCRIPT = """
import collections, os, sys
import numpy as np
import batchwell as bw

Sample = collections.namedtuple("Sample", "x label")

class Scans:
    def __init__(self, folder):
        self.paths = [f"{folder}/{row}.npy" for row in range(300)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        os.write(1, b".")
        return Sample(np.load(self.paths[index]), index)

if __name__ == "__main__":
    batch = bw.load(Scans(sys.argv[1])).read()
    assert type(batch) is Sample
"""


def test_another_process_shares_the_copy_until_a_file_changes(tmp_path, capfd):
    def loaded():
        total = bw.load(names["Scans"](str(tmp_path))).read().x.sum().item()
        return total, capfd.readouterr().out.count(".")

    for row in range(300):
        np.save(tmp_path / f"{row}.npy", 0)
    assert 300 < run_python(SCRIPT, tmp_path, env={"PYTHONHASHSEED": "1"}).stdout.count(".") <= 316
    exec(SCRIPT, names := {"__name__": "scans"})
    assert loaded() in [(0, 15), (0, 16)]
    np.save(tmp_path / "new.npy", 1)
    os.replace(tmp_path / "new.npy", tmp_path / "77.npy")
    assert loaded()[0] == 1
