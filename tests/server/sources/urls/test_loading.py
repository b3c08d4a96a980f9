"""A URL gives what the same files give on disk."""

import importlib
import io
import os
import shutil
import struct
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.server.sources.urls.support import npy
from tests.server.support import load, refusal, same


def test_a_file_with_a_name_and_a_selector(remote):
    with h5py.File(content := io.BytesIO(), "w") as file:
        file["train/x"], file["test/x"] = np.arange(6), np.arange(3)
    remote.put("a b=c.h5", content.getvalue())
    assert load(f"{remote.url}/a b=c.h5:test").plan.name == "a b=c"
    loaded = load(f"digits={remote.url}/a b=c.h5:train")
    assert loaded.plan.name == "digits"
    same(loaded["x"], np.arange(6))


def test_other_file_systems_and_an_unknown_one(tmp_path):
    np.save(tmp_path / "x.npy", [3])
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "x.npy")
    same(load(f"file://{tmp_path}/x.npy")["data"], [3])
    same(load(f"zip://x.npy::file://{archive}")["data"], [3])
    assert "nope" in refusal("nope://bucket/x.npy")


@pytest.mark.parametrize(
    ("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("http", "aiohttp", "http")]
)
def test_a_missing_package_names_its_extra(site, monkeypatch, scheme, package, extra):
    monkeypatch.delitem(importlib.import_module("fsspec.registry")._registry, scheme, raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install 'batchwell[{extra}]'" in refusal(site.url.replace("http", scheme) + "/x.npy")


@pytest.mark.parametrize(
    ("query", "arrays"),
    [("download=1", ":y"), ("se=2030-01-01T00:00:00Z&sig=a", ":y"), ("se=T00:00:00Z", ""), ("from=http://a/b", "")],
)
def test_arrays_after_a_query_are_chosen_though_the_server_ignores_the_query(site, query, arrays):
    np.savez(content := io.BytesIO(), x=[1], y=[2])
    site.put("d.npz", content.getvalue())
    assert list(load(f"{site.url}/d.npz?{query}{arrays}")) == (["y"] if arrays else ["x", "y"])
    assert site.server.fetched == [f"/d.npz?{query}"]


def test_a_folder_named_like_the_scheme_is_not_the_url(site, tmp_path, monkeypatch):
    site.put("x.npy", npy([1]))
    monkeypatch.chdir(tmp_path)
    os.mkdir("http")
    same(load(f"d={site.url}/x.npy")["data"], [1])


def test_formats_of_several_files_equal_those_on_disk(remote, tmp_path):
    zarr = pytest.importorskip("zarr")
    local = tmp_path / "local"
    zarr.open_group(local / "d.zarr", mode="w", zarr_format=2).create_array("x", data=np.arange(4), chunks=(2,))
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 2, 3)
    (local / "t.idx").write_bytes(header + struct.pack("<2i2q3q", 2, 1, 0, 4, 0, 1, 2))
    (local / "t.bin").write_bytes(np.arange(3, dtype="<u2").tobytes())
    for path in filter(Path.is_file, local.rglob("*")):
        remote.put(str(path.relative_to(local)), path.read_bytes())
    for source in ("d.zarr", "d.zarr/:x", "t.bin", "*.bin"):
        np.testing.assert_equal(dict(load(f"{remote.url}/{source}")), dict(load(f"{local}/{source}")))


@pytest.mark.parametrize("kind", ["link", "virtual", "external"])
def test_hdf5_values_in_another_file_are_refused_even_if_one_here_has_its_name(site, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    with h5py.File("other.h5", "w") as file:
        file["y"] = [7, 8]
    with h5py.File("main.h5", "w") as file:
        file["x"] = [1, 2]
        if kind == "link":
            file["y"] = h5py.ExternalLink("other.h5", "y")
        elif kind == "virtual":
            (layout := h5py.VirtualLayout((2,), "i8"))[:] = h5py.VirtualSource("other.h5", "y", (2,))
            file.create_virtual_dataset("y", layout)
        else:
            file.create_dataset("y", (2,), "i8", external=[("other.h5", 0, 16)])
    site.put("main.h5", Path("main.h5").read_bytes())
    assert "'y' lies in another file, 'other.h5'" in refusal(f"{site.url}/main.h5")
    assert list(load(f"{site.url}/main.h5:x")) == ["x"]
