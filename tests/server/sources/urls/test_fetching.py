"""A download gives the listed bytes, or an error that names the file."""

import contextlib
import io
import tarfile
import threading
import time

import numpy as np
import pytest

from batchwell.protocol.errors import InputError
from batchwell.server.planning import ReadOptions, specs_from_sources
from batchwell.server.sources import fetching, file_systems
from batchwell.server.sources.file_systems import FileSystem
from tests.server.sources.urls.stores import (
    CuttingRelay,
    answer,
)
from tests.server.sources.urls.support import npy
from tests.server.support import load, refusal, same


@pytest.mark.parametrize("change", ["rewritten", "removed", "added"])
def test_an_object_that_changes_after_it_was_listed_is_named(remote, change):
    for name in "ab":
        remote.put(f"{name}.npy", npy([1]))
    (spec,) = specs_from_sources([f"{remote.url}/*.npy"], ReadOptions())
    name = "c.npy" if change == "added" else "b.npy"
    remote.delete(name) if change == "removed" else remote.put(name, npy([2]))
    with pytest.raises(InputError, match=f"{name}(: there is no such|' changed while)"):
        spec.plan()
    same(load(f"{remote.url}/*.npy")["data"], {"rewritten": [1, 2], "removed": [1], "added": [1, 1, 2]}[change])


@pytest.mark.parametrize("piece_bytes", [fetching.PIECE_BYTES, 2 << 20], ids=["whole", "in pieces"])
def test_s3_goes_on_after_a_cut_connection(bucket, monkeypatch, piece_bytes):
    monkeypatch.setattr(fetching, "PIECE_BYTES", piece_bytes)
    values = np.arange(300_000)
    bucket.put("x.npy", npy(values))
    with contextlib.closing(CuttingRelay(int(bucket.endpoint.rpartition(":")[2]), 1 << 20)) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", relay.url)
        same(load(f"{bucket.url}/x.npy")["data"], values)
    assert relay.cuts == 1


@pytest.mark.parametrize("says_its_length", [True, False])
def test_half_a_file_is_refused_and_the_next_start_keeps_the_whole_ones(site, says_its_length):
    def send_half(handler):
        if handler.path != "/b.csv":
            return False
        time.sleep(0.3)
        handler.send_response(200)
        if says_its_length:
            handler.send_header("Content-Length", "6")
        handler.end_headers()
        return handler.wfile.write(b"x\n1\n")

    for name in "ab":
        site.put(f"{name}.csv", b"x\n1\n2\n")
    site.server.before_get = send_half
    assert "b.csv" in refusal(f"{site.url}/*.csv")
    site.server.before_get = lambda handler: False
    assert load(f"{site.url}/*.csv")["x"].tolist() == [1, 2, 1, 2]


def test_a_redirect_is_followed_as_it_is_spelt(site):
    site.put("x.npy", npy([1]))
    signed = "/x.npy?name=a%2Fb%3B%2A"
    site.server.before_get = lambda handler: handler.path == "/x.npy" and answer(handler, b"", 302, Location=signed)
    load(f"{site.url}/x.npy")
    assert site.server.fetched == ["/x.npy", signed]


def test_a_large_object_comes_in_pieces(bucket, monkeypatch):
    monkeypatch.setattr(fetching, "PIECE_BYTES", 1000)
    bucket.put("x.npy", npy(np.arange(1000)))
    same(load(f"{bucket.url}/x.npy")["data"], np.arange(1000))


def test_an_object_that_changes_between_its_pieces_is_not_served_mixed(bucket, monkeypatch):
    read = FileSystem.read

    async def read_and_rewrite(system, path, start, end):
        content = await read(system, path, start, end)
        if start == 0:
            bucket.put("x.npy", npy(np.full(1000, 2)))
        return content

    bucket.put("x.npy", npy(np.full(1000, 1)))
    monkeypatch.setattr(fetching, "PIECE_BYTES", 5000)
    with monkeypatch.context() as patch:
        patch.setattr(file_systems, "CONNECTIONS", 2)
        patch.setattr(FileSystem, "read", read_and_rewrite)
        assert "'x.npy' changed while it was downloading" in refusal(f"{bucket.url}/x.npy")
    same(load(f"{bucket.url}/x.npy")["data"], np.full(1000, 2))


def test_files_come_at_once_and_a_cancel_does_not_wait_for_a_silent_server(site, cache):
    for number in range(4):
        site.put(f"{number}.npy", npy([number]))
    (spec,) = specs_from_sources([f"{site.url}/*.npy"], ReadOptions())
    is_cancelled, answered = threading.Event(), []
    site.server.before_get = lambda handler: is_cancelled.wait(30) or answered.append(handler.path)

    def cancel(*_):
        if len(site.server.fetched) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        spec.download(cancel)
    is_cancelled.set()
    assert not answered
    assert not list(cache.rglob("partial"))


def test_an_archives_members_are_not_mixed_nor_known_by_their_date(tmp_path):
    for start in (0, 1):
        with tarfile.open(tmp_path / "all.tar", "w") as archive:
            for number in range(20):
                member, content = tarfile.TarInfo(f"{number}.npy"), npy(np.full(20_000, start + number))
                member.size, member.mtime = len(content), 1000
                archive.addfile(member, io.BytesIO(content))
        same(load(f"tar://*.npy::file://{tmp_path}/all.tar")["data"], np.arange(start, start + 20).repeat(20_000))
