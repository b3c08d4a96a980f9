"""The samples' names, from the files to the trainer."""

import os
import pickle
from dataclasses import replace

import numpy as np
import pytest

from batchwell.client.link.endpoint import Endpoint
from batchwell.client.link.remote import Remote
from batchwell.protocol.description import Description
from batchwell.protocol.errors import DatasetChanged
from batchwell.protocol.names import Names
from batchwell.server import serve
from tests.server.writers import write_images
from tests.support import free_address

pytestmark = pytest.mark.usefixtures("here")


def remote(*addresses, name=None):
    return Remote([Endpoint(address) for address in addresses], name, "auto", 5)


def test_names_survive_the_cache_and_any_spelling():
    expected = ["a b/\n2.png", "a b/é1.png", os.fsdecode(b"c/\xff3.png")]
    for number, name in enumerate(expected):
        write_images(f"photos/{name}", [number])
    entries = set()
    for _ in range(2):
        with serve({"photos": "photos"}, device="cpu", cache_dir="cache") as server:
            copy = pickle.loads(pickle.dumps(remote(server.address)))
            assert copy.names().take(np.array([2, 0, 1, 0])) == [expected[row] for row in (2, 0, 1, 0)]
            assert copy.names() is copy.names()
        entries |= {entry.inode() for entry in os.scandir("cache")}
    assert len(entries) == 1


def test_names_longer_than_one_message():
    folder = "/".join(["f" * 250] * 12)
    write_images(f"photos/{folder}/{{}}.png", [0])
    for number in range(1, 400):
        os.link(f"photos/{folder}/0.png", f"photos/{folder}/{number}.png")
    with serve({"photos": "photos"}, device="cpu", label_from_name="([0-9]+)") as server:
        names = remote(server.address).names()
    assert len(names.data) > 1 << 20
    assert set(names.take(np.arange(400))) == {f"{folder}/{number}.png" for number in range(400)}


def test_the_same_values_under_other_names_are_not_mixed_in():
    write_images("ours/{}.png", [1, 2])
    write_images("theirs/x{}.png", [1, 2])
    address = free_address()
    with serve({"d": "theirs"}, device="cpu") as replica:
        with serve({"d": "ours"}, device="cpu", listen=address):
            alone, among_replicas = remote(address), remote(address, replica.address)
            among_replicas._servers._endpoints = among_replicas._servers._endpoints[::-1]
            assert among_replicas.names().take(np.arange(2)) == ["1.png", "2.png"]
        assert remote(replica.address).description.fingerprint == alone.description.fingerprint
    with serve({"d": "theirs"}, device="cpu", listen=address), pytest.raises(DatasetChanged, match="file names"):
        alone.names()


def test_why_there_are_no_names(address):
    small = remote(address, name="small")
    with pytest.raises(ValueError, match="have no names, since they are not a file each"):
        small.names()
    as_released = replace(small.description, names=None).to_proto()
    assert not as_released.HasField("names")
    small._servers.description = Description.from_proto(as_released)
    with pytest.raises(ValueError, match="a release that does not give the names"):
        small.names()


def test_no_names_are_not_one_empty_name():
    assert (len(Names.of([])), len(Names.of([""]))) == (0, 1)
