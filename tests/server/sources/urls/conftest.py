"""A bucket and a site for each test, and a cache folder of its own."""

import shutil

import pytest

from tests.server.sources.urls.stores import SeaweedFs, WebServer, s3_environment
from tests.server.sources.urls.support import Bucket, Site
from tests.support import free_address


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Even a test with no bucket must not reach AWS, should the refusal that it expects fail to come."""
    pytest.importorskip("s3fs")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in s3_environment(f"http://{free_address()}").items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("no S3 server: install seaweedfs")
    with SeaweedFs(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, tmp_path, monkeypatch):
    for name, value in s3_environment(s3_server.endpoint).items():
        monkeypatch.setenv(name, value)
    return Bucket(s3_server, tmp_path.name)


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    with WebServer(tmp_path / "site") as server:
        yield Site(server)


@pytest.fixture(params=["bucket", "site"])
def remote(request):
    return request.getfixturevalue(request.param)
