"""What `load` counts as the same thing, and how long the server keeps it. The tests share one server."""

import contextlib
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import batchwell as bw
from batchwell.server.mapstyle import source as map_style
from batchwell.server.sources.object_store import ObjectStore
from batchwell.server.storage import placing
from tests.local.support import Child, OwnServer, in_child, segments_of, values
from tests.server.sources.urls.stores import WebServer
from tests.support import eventually, numbered


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    # A socket's address holds 108 bytes, and gRPC reads one as a URI.
    folder = tmp_path_factory.mktemp("sockets") / ("a long name, 100% é?#" * 6)
    with pytest.MonkeyPatch.context() as patch, OwnServer(folder, patch) as server:
        anchor = bw.load({"y": [7]}, name="anchor", device="cpu")
        yield server
        assert values(anchor) == [7]


@pytest.fixture
def server(running, here, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "users cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield running
    for name in {each["name"] for each in running.datasets() if not each["removed"]} - {"anchor"}:
        running.ask("remove", name=name)


def listed(server, name):
    return [each for each in server.datasets(name) if not each["removed"]]


def test_a_file_is_held_once_however_it_is_named(server, here):
    np.savez("train.npz", **numbered(100))
    data = bw.load("train.npz")
    stream = data.batches(30, "y")
    assert sorted(torch.cat(list(stream)).tolist()) == list(range(100))
    assert stream.transport == "shared-memory"
    segments = segments_of(server.status()["pid"])
    with Child(lambda: values(bw.load(here / "train.npz", name="other"))) as child:
        assert child.result() == list(range(100))
    assert repr(bw.load("./train.npz", name="mine")).startswith("<Dataset 'mine'")
    assert segments_of(server.status()["pid"]) == segments
    assert server.log.count("added 'train'") == 1


def test_other_options_or_arrays_of_a_file_are_another_dataset(server):
    np.savez("options.npz", **numbered(10))
    loaded = bw.load("options.npz"), bw.load("options.npz:y"), bw.load("options.npz", dtype="float16")
    assert [list(each.fields) for each in loaded] == [["x", "y"], ["y"], ["x", "y"]]
    assert loaded[2].read("x", device="cpu").dtype == torch.float16


def test_an_edited_file_gives_the_new_data_and_a_running_job_keeps_the_old(server):
    np.save("edited.npy", np.arange(10))
    old, times = bw.load("edited.npy"), os.stat("edited.npy")
    np.save("edited.npy", np.arange(10) + 1)
    os.utime("edited.npy", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert values(bw.load("edited.npy"), "data") == list(range(1, 11))
    assert values(old, "data") == in_child(lambda: values(old, "data")) == list(range(10))
    assert [each["removed"] for each in server.datasets("edited")] == [True, False]
    old = None
    eventually(lambda: len(server.datasets("edited")) == 1)


def test_a_file_that_is_saved_again_unchanged_stays_one_copy(server):
    np.save("same.npy", np.arange(10))
    first = bw.load("same.npy")
    np.save("same.npy", np.arange(10))
    assert values(bw.load("same.npy"), "data") == values(first, "data")
    assert [each["removed"] for each in server.datasets("same")] == [False]


def test_a_new_shard_is_seen(server):
    np.save("shard-1.npy", np.arange(3))
    assert len(bw.load("shard-*.npy")) == 3
    np.save("shard-2.npy", np.arange(4))
    assert len(bw.load("shard-*.npy")) == 7


def test_arrays_are_known_by_all_their_values(server):
    arrays = numbered(100_000)
    before = bw.load(arrays, name="arrays")
    bw.load({name: torch.from_numpy(each.copy()) for name, each in arrays.items()}, name="arrays")
    assert len(listed(server, "arrays")) == 1
    arrays["x"][54_321, 2] = -1
    assert bw.load(arrays, name="arrays")[54_321].x[2] == -1
    assert before[54_321].x[2] == 54_321 * 4 + 2


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"y": [1, 2]}, {"z": [1, 2]}),
        ({"y": np.zeros((2, 4))}, {"y": np.zeros((2, 2, 2))}),
        ({"y": np.zeros(2, np.int32)}, {"y": np.zeros(2, np.float32)}),
        ({"y": ["cat", "dog"]}, {"y": ["cat", "eel"]}),
        ({"y": [np.arange(1), np.arange(1, 3)]}, {"y": [np.arange(2), np.arange(2, 3)]}),
        (pd.DataFrame({"y": [1, 2], "z": [3, 4]}), pd.DataFrame({"y": [3, 4], "z": [1, 2]})),
    ],
    ids=["name", "shape", "type", "classes", "lengths", "table"],
)
def test_arrays_with_the_same_bytes_may_differ(server, one, other):
    for source in (one, other, one, other):
        bw.load(source, name="pair")
    assert len(listed(server, "pair")) == 2


def test_files_beside_arrays_are_both_checked(server):
    np.save("x.npy", np.arange(3))
    np.save("z.npy", np.arange(3) + 10)
    labels = np.zeros(3, int)

    def load(x="x.npy", z="z.npy"):
        data = bw.load({"x": x, "z": z, "y": labels}, name="mixed")
        return values(data, "x"), values(data)

    assert load() == load() == ([0, 1, 2], [0, 0, 0])
    assert len(listed(server, "mixed")) == 1
    assert load("z.npy", "x.npy") == ([10, 11, 12], [0, 0, 0])
    labels[1] = 5
    assert load() == ([0, 1, 2], [0, 5, 0])
    np.save("x.npy", np.arange(3) * 2)
    assert load() == ([0, 2, 4], [0, 5, 0])


def test_a_function_is_called_only_if_its_name_is_neither_held_nor_cached(server):
    calls = []

    def make():
        calls.append(None)
        return {"y": [len(calls)]}

    def load(**options):
        return values(bw.load(make, name="faces", **options))

    assert load(cache_dir="cache") == load() == [1]
    server.ask("remove", name="faces")
    assert load(cache_dir="cache") == [1]
    assert load(cache_dir="cache", refresh=True) == load() == [2]
    server.ask("remove", name="faces")
    assert load(cache_dir="cache") == [2]
    server.ask("remove", name="faces")
    assert load() == [3]


def test_a_function_that_was_called_is_not_overruled_by_an_entry_on_disk(server, monkeypatch):
    monkeypatch.setattr(placing, "free_memory", lambda: 0)
    for value in (1, 2):
        assert values(bw.load(lambda: {"y": [value]}, name="large")) == [value]  # noqa: B023
        assert listed(server, "large")[0]["placements"][0].startswith("disk")
        server.ask("remove", name="large")


def test_a_named_device_gets_a_copy_there_and_auto_takes_any(server):
    np.save("placed.npy", np.arange(5))
    for device, copies in (("disk", 1), ("auto", 1), ("cpu", 2), ("disk", 2)):
        assert values(bw.load("placed.npy", device=device), "data") == list(range(5))
        assert len(listed(server, "placed")) == copies


def test_a_cache_file_that_was_cut_is_built_again(server, here):
    np.save("cut.npy", np.arange(5000))
    bw.load("cut.npy", device="disk", cache_dir="cache")
    (entry,) = (here / "cache").iterdir()
    entry.chmod(0o600)
    os.truncate(entry, 100)
    assert values(bw.load("cut.npy", device="disk", cache_dir="cache"), "data") == list(range(5000))


def test_warnings_come_with_a_held_copy_too(server):
    np.savez("odd.npz", y=np.arange(4), z=np.arange(4), note=np.arange(3))
    for _ in range(2):
        with pytest.warns(UserWarning, match="odd: 'note' is left out"):
            bw.load("odd.npz")


def fails():
    raise KeyError("the user's own")


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("missing.h5", {}, ValueError, "no such file"),
        (None, {}, ValueError, "cannot be served"),
        (fails, {}, ValueError, "needs a name"),
        (fails, {"name": "fails"}, KeyError, "the user's own"),
        ([1], {"name": "a/b"}, ValueError, "slash"),
        ([1], {"name": ""}, ValueError, "not a name"),
        ([1], {"device": "tpu"}, ValueError, "no device 'tpu'"),
        ([1], {"clases": "y"}, ValueError, "classes"),
        (TensorDataset, {}, ValueError, "TensorDataset is a class"),
        ([1], {"batch_size": 4}, ValueError, r"batches\(batch_size="),
        ([1], {"num_workers": 4}, ValueError, "are workers="),
    ],
)
def test_a_mistake_leaves_the_server_as_it_was(server, source, options, error, message):
    before = [each["name"] for each in listed(server, None)]
    with pytest.raises(error, match=message):
        bw.load(source, **options)
    eventually(lambda: not server.status()["reading"])
    assert [each["name"] for each in listed(server, None)] == before


@pytest.mark.parametrize("text", ["ten", "-1", "nan", "inf"])
def test_a_time_to_keep_must_be_seconds(server, monkeypatch, text):
    monkeypatch.setenv("BATCHWELL_KEEP", text)
    with pytest.raises(ValueError, match="BATCHWELL_KEEP"):
        bw.load([1])


def test_a_dataset_is_dropped_after_its_last_holder_and_its_memory_returns(server, monkeypatch, without_collector):
    monkeypatch.setenv("BATCHWELL_KEEP", "0.2")
    before = segments_of(os.getpid())
    part = bw.load(numbered(11), name="brief").subset([3])
    (segment,) = segments_of(os.getpid()) - before
    batches = iter(pickle.loads(pickle.dumps(part)).batches(1, "y"))
    del part
    assert next(batches).tolist() == [3]
    (status,) = server.datasets("brief")
    assert (status["holders"], status["drops_in_seconds"]) == ([os.getpid()], None)
    del batches
    eventually(lambda: not server.datasets("brief"))
    eventually(lambda: segment not in segments_of(os.getpid()) | segments_of(server.status()["pid"]))


def test_a_fork_that_does_not_use_a_dataset_does_not_keep_it(server):
    data = bw.load(numbered(12), name="forked")
    assert in_child(lambda: segments_of(os.getpid())) == set()
    with Child(lambda: os.read(os.pipe()[0], 1)):
        del data
        eventually(lambda: server.datasets("forked")[0]["drops_in_seconds"])


@pytest.fixture
def four_megabytes(server, monkeypatch):
    """A machine with so little memory. A quarter of what is free is left for working."""
    monkeypatch.setattr(placing, "free_memory", lambda: 4_000_000 - sum(each["bytes"] for each in listed(server, None)))

    def load(name, megabytes):
        return bw.load(np.full(int(megabytes * 1e6), ord(name), np.uint8), name=name, device="cpu")

    return load


def test_idle_datasets_make_room_oldest_first_and_only_if_that_helps(server, four_megabytes):
    def idle():
        return [each["name"] for each in server.datasets() if each["drops_in_seconds"]]

    held = four_megabytes("h", 1)
    for name in "ab":
        four_megabytes(name, 1)
        eventually(lambda: name in idle())  # noqa: B023
    with pytest.raises(ValueError, match="does not fit in memory"):
        four_megabytes("z", 2.5)
    assert idle() == ["a", "b"]
    new = four_megabytes("c", 1.2)
    assert idle() == ["b"]
    assert (int(held[0].data), int(new[0].data)) == (ord("h"), ord("c"))


def test_idle_datasets_make_room_for_a_map_style_dataset_too(server, four_megabytes, monkeypatch):
    monkeypatch.setattr(map_style, "free_memory", placing.free_memory)
    four_megabytes("a", 2.5)
    eventually(lambda: server.datasets("a")[0]["drops_in_seconds"])
    assert len(bw.load(TensorDataset(torch.zeros(20, 25_000)), device="cpu", workers=0)) == 20
    assert not server.datasets("a")


def test_a_url_stays_out_of_a_pickled_dataset(server, here):
    pytest.importorskip("fsspec")
    np.save("remote.npy", np.arange(3))
    data = bw.load(f"file://{here}/remote.npy")
    assert values(data, "data") == [0, 1, 2]
    assert b"file://" not in pickle.dumps(data)
    np.save("remote.npy", np.arange(4))
    assert len(bw.load(f"file://{here}/remote.npy")) == 4


@pytest.mark.filterwarnings("ignore:.*is left out")
def test_a_url_is_listed_once_and_its_secret_stays_in_this_process(server, here, monkeypatch):
    pytest.importorskip("aiohttp")
    np.savez("remote.npz", y=np.arange(3), left_out=np.arange(2))
    os.utime("remote.npz", (0, 0))
    with WebServer(here) as web:
        url = f"{web.url}/remote.npz?token=hunter2"
        data, listings, original = bw.load(url, cache_dir="cache"), [], ObjectStore.list
        monkeypatch.setattr(ObjectStore, "list", lambda store: listings.append(store) or original(store))
        assert values(bw.load(url, cache_dir="cache")) == [0, 1, 2]
    assert len(listings) == len(listed(server, "remote")) == 1
    status = server.status()

    def read_what_is_kept():
        with contextlib.suppress(FileNotFoundError):  # the file of the server's last reply may close meanwhile
            held = [file for file in Path(f"/proc/{status['pid']}/fd").iterdir() if "memfd:" in str(file.resolve())]
            return [file.read_bytes() for file in (*held, *here.glob("cache/*.batchwell"))]

    kept = eventually(read_what_is_kept)
    assert any(b"remote.npz" in each for each in kept)
    assert b"hunter2" not in b"".join([*kept, pickle.dumps(data), f"{status}{server.log}".encode()])


def test_memory_that_another_reader_has_yet_to_fill_is_counted(server, four_megabytes):
    with server.connect() as reader:
        reader.ask("claim", key="another", name="another")
        reader.ask("reserve", size=2_500_000)
        with pytest.raises(ValueError, match="beside the other datasets"):
            four_megabytes("a", 1)
    eventually(lambda: not server.status()["reading"])
    assert len(four_megabytes("a", 1)) == 1_000_000
