"""Which files a glob or a folder at a URL names."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from batchwell.server.sources.object_store import ObjectStore
from tests.server.sources.urls.stores import answer, flat_s3, s3_environment
from tests.server.sources.urls.support import npy, png
from tests.server.support import load, refusal, same


def test_a_glob_fetches_only_its_matches_and_joins_them_in_natural_order(remote, cache):
    for name in ("s/part-10.npy", "s/part-2.npy", "s/deep/er/part-11.npy", "s/other.npy"):
        remote.put(name, npy([len(name)]))
    same(load(f"{remote.url}/s/part-*.npy")["data"], [12, 13])
    assert sorted(path.name for path in cache.rglob("*.npy")) == ["part-10.npy", "part-2.npy"]
    same(load(f"{remote.url}/s/**/part-*.npy")["data"], [21, 12, 13])
    assert "no file matches" in refusal(f"{remote.url}/s/*.h5")


def test_a_folder_keeps_its_names_and_an_empty_class(remote):
    for name, content in {"pets/ant/": b"", "pets/cät/1 #.png": png(1), "pets/dog/x/[2].png": png(2)}.items():
        remote.put(name, content)
    loaded = load(f"{remote.url}/pets/")
    assert (loaded.plan.name, loaded.classes("label")) == ("pets", ("ant", "cät", "dog"))
    assert loaded.plan.names.take(np.arange(2)) == ["cät/1 #.png", "dog/x/[2].png"]
    assert loaded["image"][:, 0, 0, 0].tolist() == [1, 2]


def test_a_listing_of_more_than_a_page(bucket):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: bucket.put(f"many/{number}.npy", npy([number])), range(1003)))
    for source in ("many", "many/*.npy"):
        assert set(ObjectStore(f"{bucket.url}/{source}").list().files) == {f"many/{n}.npy" for n in range(1003)}
    same(load(f"{bucket.url}/many/*99.npy")["data"], np.arange(99, 1000, 100))  # 999 is the last key of all


def test_a_subfolder_that_fails_to_list_is_an_error_and_no_missing_class(site):
    site.put("pets/cat/1.png", png(1))
    site.put("pets/dog/2.png", png(2))
    site.server.before_get = lambda handler: handler.path == "/pets/dog/" and (handler.send_error(503) or True)
    assert "503" in refusal(f"{site.url}/pets/")


def test_an_index_page_cannot_name_a_path_outside_the_copy(site, cache):
    def index(handler):
        handler.send_response(200)
        handler.end_headers()
        return handler.wfile.write(b'<a href="../">up</a> <a href="?C=N">name</a> <a href="..%2F..%2Fx.npy">x</a>')

    site.server.before_get = index
    assert "which no file can have" in refusal(f"{site.url}/folder/")
    assert not cache.exists()


def test_a_name_with_brackets_comes_before_the_glob(remote):
    for name, value in {"a[1].npy": 1, "a1.npy": 2, "[v]/b1.npy": 3, "v/b1.npy": 4}.items():
        remote.put(name, npy([value]))
    found = [load(f"{remote.url}/{name}")["data"].item() for name in ("a[1].npy", "a[0-1].npy", "[v]/b[1].npy")]
    assert found == [1, 2, 3]


def test_an_index_page_loses_no_name_and_its_query_goes_with_each_request(site):
    names = ["cat/http1.png", "cat/it's.png", "dog/r&b.png"]
    for shade, name in enumerate(names):
        site.put(f"pets/{name}", png(shade))
    pages = {
        "/pets/": b'<a href="/pets/cat/">.</a> <a href=dog>.</a> <a href="/">up</a> <a href="?C=N">name</a>',
        "/pets/cat/": b"""<a href="http1.png">.</a> <a href="it's.png">.</a>""",
        "/pets/dog/": b'<a href="r&amp;b.png">.</a>',
    }
    site.server.before_get = lambda handler: (page := pages.get(handler.path[:-4])) and answer(handler, page)
    assert load(f"{site.url}/pets/?v=2").plan.names.take(np.arange(3)) == names
    assert {path.partition("?")[2] for path in site.server.fetched} == {"v=2"}


def test_keys_that_no_folder_can_hold_are_named_and_markers_are_ignored(site, monkeypatch):
    for name, value in s3_environment(site.url).items():
        monkeypatch.setenv(name, value)
    objects = {"pets/": b"", "pets/cat": b"", "pets/cat/1.png": png(1), "pets/dog/": b"", "pets/dog/2.png": png(2)}
    site.server.before_get = flat_s3(objects)
    assert load("s3://data/pets/").labels("label") == ["cat", "dog"]
    for key, complaint in {"dog": "both an object and a folder", "dog//3.png": "part ''", "../3.png": "'..'"}.items():
        site.server.before_get = flat_s3(objects | {f"pets/{key}": png(3)})
        assert complaint in refusal("s3://data/pets/")
