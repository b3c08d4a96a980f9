"""Keys, passwords and signatures are never shown or stored."""

import os
import subprocess

import pytest

from batchwell.cli import config_file
from batchwell.protocol.errors import InputError
from batchwell.server.sources import urls
from tests.server.sources.urls.stores import KEY, SECRET
from tests.server.sources.urls.support import npy
from tests.server.support import refusal
from tests.support import BATCHWELL, ServerProcess


def test_wrong_keys_are_refused_and_not_shown(bucket, monkeypatch):
    bucket.put("x.npy", npy([1]))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    for source in ("x.npy", "*.npy"):
        message = refusal(f"{bucket.url}/{source}")
        assert "refuses access" in message
        assert not any(secret in message for secret in (KEY, "wrong-secret"))


def test_a_signed_url_is_served_and_its_query_is_nowhere(bucket, cache):
    bucket.put("x.npy", npy([1]))
    key = {"Bucket": "data", "Key": f"{bucket.prefix}/x.npy"}
    signed = bucket.client.generate_presigned_url("get_object", key, 600)
    with ServerProcess(signed, "--device=cpu", f"--cache-dir={cache}/batchwell") as server:
        status = subprocess.check_output([*BATCHWELL, "status", "--json", server.address], text=True)
        shown = server.stdout + server.stderr + status + refusal(signed[:-4] + "0000") + refusal(f"{signed}:y")
    written = b"".join(os.fsencode(path) + path.read_bytes() for path in cache.rglob("*") if path.is_file())
    for secret in (KEY, SECRET, signed[-60:-4], "X-Amz"):
        assert secret not in shown
        assert secret.encode() not in written
    assert "refuses access" in shown


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://ann:p@ss@host:80/a@b.h5?sig=1:x", "https://host:80/a@b.h5"),
        ("got 403 at http://token@host/x?k=v again", "got 403 at http://host/x again"),
        ("zip://*.csv::sftp://ann:pass@host/x.zip", "zip://*.csv::sftp://host/x.zip"),
        ("s3://bucket/part-?.npy", "s3://bucket/part-?.npy"),
        ("https://host/a b.h5?sig=1", "https://host/a b.h5"),
        ("abfs://box/x.h5?sig=1", "abfs://box/x.h5"),
        ("s3://KEY:se/cret@bucket/x.h5", "s3://bucket/x.h5"),
    ],
)
def test_redaction(text, shown):
    assert urls.redacted(text) == shown


def test_a_password_in_a_url_is_not_shown(site):
    site.put("x.npy", b"no array")
    url = site.url.replace("://", "://ann:hunter2@")
    for source in ("x.npy", "y.npy", "", "*.h5"):
        assert "hunter2" not in refusal(f"{url}/{source}")


def test_a_mistyped_url_shows_no_secret(site, tmp_path):
    host = site.url.removeprefix("http://")
    for source in (f"d= {site.url}/x?k=hunter2", f"'{site.url}/x?k=hunter2'", f"http:/{host}/x?k=hunter2"):
        assert "hunter2" not in refusal(source)
    for password in ("hunter2/x", "hunter2/x:y", "hunter2?x", "hunter2#x"):
        message = refusal(f"http://127.0.0.1:{password}@{host}/x")
        assert message.startswith(f"{site.url}/x: in a URL's password, write / as %2F")
    assert refusal("s3://KEY:hunter2@data/x").startswith("s3://data/x: this store takes no keys in its URL")
    assert "hunter2" not in refusal(f"{site.url}/a b?k=1 hunter2")
    for text in ('[datasets.d]\nsource = ["{}"]', 'sources = [["{}"]]'):
        (path := tmp_path / "b.toml").write_text(text.format(f"{site.url}/x?k=hunter2"))
        with pytest.raises(InputError, match="takes") as caught:
            config_file.read(path)
        assert "hunter2" not in str(caught.value)
