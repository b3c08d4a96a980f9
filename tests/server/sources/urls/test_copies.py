"""The local copy follows the store, and servers can share it."""

import contextlib
import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchwell as bw
from batchwell.protocol.errors import InputError
from batchwell.server.planning import ReadOptions, specs_from_sources
from batchwell.server.storage import store
from tests.server.sources.urls.support import npy, stored
from tests.server.support import load, same
from tests.support import eventually


def test_only_changed_objects_are_fetched_again_and_the_cache_follows(remote, tmp_path):
    for number in range(3):
        remote.put(f"{number}.npy", npy([number]))
    source, size, folder = f"{remote.url}/*.npy", len(npy([0])), tmp_path / "named"
    assert stored(source, cache_dir=folder)[0] == 3 * size
    fetched, notes = stored(source, cache_dir=folder)
    assert (fetched, "Read from the cache" in notes) == (0, True)
    remote.put("1.npy", npy([7]))
    fetched, notes = stored(source, cache_dir=folder)
    assert (fetched, "out of date" in notes) == (size, True)
    remote.delete("0.npy")
    with bw.serve({"d": source}, cache_dir=folder, device="cpu") as server:
        assert bw.connect(server.address).read("data", device="cpu").tolist() == [7, 2]


def test_a_copy_that_was_edited_here_is_fetched_again(site, cache):
    site.put("x.npy", npy([1]))
    load(f"{site.url}/x.npy")
    next(cache.rglob("x.npy")).write_bytes(npy([2]))
    same(load(f"{site.url}/x.npy")["data"], [1])


def test_an_etag_shows_a_change_that_the_size_and_the_date_hide(site):
    path = site.server.folder / "x.npy"
    for value in (1, 1, 2):
        path.write_bytes(npy([value]))
        os.utime(path, (1000, 1000))
        site.server.etag = f'"{value}"'
        same(load(f"{site.url}/x.npy")["data"], [value])
    assert len(site.server.fetched) == 2


def test_a_file_rewritten_within_the_second_of_its_date_is_fetched_again(site):
    path, second = site.server.folder / "x.npy", int(time.time()) + 1
    for value in (1, 2):
        path.write_bytes(npy([value]))
        os.utime(path, (second, second))
        same(load(f"{site.url}/x.npy")["data"], [value])


def test_a_url_that_is_signed_again_keeps_its_copy_but_another_query_does_not(site):
    site.put("x.npy", npy([1]))
    for query in ("id=1&X-Amz-Signature=a", "id=1&X-Amz-Signature=b", "id=2&X-Amz-Signature=b"):
        load(f"{site.url}/x.npy?{query}")
    assert site.server.fetched == ["/x.npy?id=1&X-Amz-Signature=a", "/x.npy?id=2&X-Amz-Signature=b"]


def test_servers_that_share_a_folder_download_once_and_can_stop_waiting(site):
    site.put("x.npy", npy([1]))
    first, second, third = (specs_from_sources([f"{site.url}/x.npy"], ReadOptions())[0] for _ in range(3))
    is_waiting = threading.Event()
    site.server.before_get = lambda handler: not is_waiting.wait(30)

    def cancel(*_):
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as threads:
        downloading = threads.submit(first.download, None)
        eventually(lambda: site.server.fetched)
        with pytest.raises(KeyboardInterrupt):
            second.download(cancel)
        third.download(lambda *_: is_waiting.set())
        downloading.result()
    assert site.server.fetched == ["/x.npy"]


@pytest.mark.parametrize("value", [1, 2])
def test_a_load_fails_only_if_another_server_changes_the_copy_under_it(site, value):
    site.put("a.npy", npy([1]))
    source = f"{site.url}/*.npy"

    @functools.cache
    def another_server():
        site.put("a.npy" if value == 1 else "b.npy", npy([value]))
        load(source)

    outcome = (
        pytest.raises(InputError, match="changed while it was loading") if value == 2 else contextlib.nullcontext()
    )
    with outcome:
        specs = specs_from_sources([source], ReadOptions())
        store(specs, device="cpu", progress=lambda name, *_: "://" in name or another_server())[0].close()
    assert another_server.cache_info().currsize


def test_a_copy_that_was_not_used_for_a_month_is_removed(site, cache):
    for name, days in {"a": 31, "b": 29, "c": 0}.items():
        site.put(f"{name}.npy", npy([1]))
        load(f"{site.url}/{name}.npy")
        os.utime(next(cache.rglob(f"{name}.npy")).parents[1] / "lock", (0, time.time() - days * 86400))
    assert sorted(path.name for path in cache.rglob("*.npy")) == ["b.npy", "c.npy"]
    same(load(f"{site.url}/a.npy")["data"], [1])
