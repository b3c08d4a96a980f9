"""A bucket and a site that tests fill in the same way, and small files to put there."""

import io
import os
import time

import numpy as np
from PIL import Image

from batchwell.server.planning import ReadOptions, specs_from_sources
from batchwell.server.storage import store


class Bucket:
    def __init__(self, server, prefix):
        self.server, self.prefix, self.url = server, prefix, f"s3://data/{prefix}"
        self.endpoint, self.client = server.endpoint, server.client

    def put(self, name, content):
        self.server.put_small(f"{self.prefix}/{name}", content)

    def delete(self, name):
        self.client.delete_object(Bucket="data", Key=f"{self.prefix}/{name}")


class Site:
    def __init__(self, server):
        self.server, self.url, self._written = server, server.url, time.time() - 1000

    def put(self, name, content):
        path = self.server.folder / name
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            path.write_bytes(content)
            self._written += 1
            os.utime(path, (self._written, self._written))

    def delete(self, name):
        (self.server.folder / name).unlink()


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def png(shade):
    Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "png")
    return file.getvalue()


def stored(source, **arguments):
    """The bytes that were downloaded for it, and its notes."""
    reports = [0]
    specs = specs_from_sources([source], ReadOptions(), cache_dir=arguments.get("cache_dir"))
    (result,) = store(
        specs, device="cpu", progress=lambda name, done, _: "://" in name and reports.append(done), **arguments
    )
    result.close()
    return reports[-1], " ".join(result.notes)
