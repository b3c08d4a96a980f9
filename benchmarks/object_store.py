"""Loading from S3 on loopback, beside fsspec's own `get` of the same objects."""

import io
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from botocore.exceptions import ClientError

from batchwell.server.planning import ReadOptions, specs_from_sources
from batchwell.server.storage import store
from benchmarks.harness import interleaved, show
from tests.server.sources.urls.stores import SeaweedFs, s3_environment
from tests.support import eventually

CASES = {"32 shards of 16 MiB": (32, 16 << 20), "1,000 files of 128 KiB": (1000, 128 << 10)}


def measure() -> dict[str, Any]:
    if not shutil.which("weed"):
        return {"not measured": "seaweedfs is not installed"}
    results = {}
    with tempfile.TemporaryDirectory() as folder, SeaweedFs(Path(folder)) as server:
        os.environ.update(s3_environment(server.endpoint))
        for title, (count, size) in CASES.items():
            np.save(content := io.BytesIO(), np.random.default_rng(0).integers(256, size=(4, size // 4), dtype="u1"))
            with ThreadPoolExecutor(4) as threads:
                list(
                    threads.map(
                        partial(_put, server.client, content.getvalue()), [f"{count}/{n}.npy" for n in range(count)]
                    )
                )
            url = f"s3://data/{count}/*.npy"
            seconds = interleaved({"ours": partial(_load, url, 4 * count), "get": partial(_get, url, count)}, 3)
            results[title] = {"MB/s": count * size / seconds["ours"] / 1e6, "ratio": seconds["get"] / seconds["ours"]}
    return results


def _put(client: Any, content: bytes, key: str) -> None:
    def is_stored() -> Any:
        with suppress(ClientError):  # a new server fails writes for 15 seconds
            return client.put_object(Bucket="data", Key=key, Body=content)

    eventually(is_stored, 60)


def _load(url: str, rows: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        (stored,) = store(specs_from_sources([url], ReadOptions(), cache_dir=Path(folder)), device="cpu")
        seconds = time.perf_counter() - start
        stored.close()
    assert stored.description.schema.rows == rows
    return seconds


def _get(url: str, files: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        fsspec.filesystem("s3", skip_instance_cache=True).get(url, folder + "/")
        seconds = time.perf_counter() - start
        assert len(os.listdir(folder)) == files
    return seconds


if __name__ == "__main__":
    show(measure())
