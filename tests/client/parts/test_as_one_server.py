"""A dataset in parts gives what one server of the whole gives."""

import itertools
import pickle

import numpy as np
import pytest
import torch

import batchwell as bw

FIXED = ("y", "wide", "kind", bw.ROW)
PADDED = (bw.Field("tokens", torch.int64, fill=-1), bw.Positions("tokens"), bw.Mask("tokens"), bw.ROW)
STREAMS = {
    "fixed": lambda data: data.batches(100, FIXED),
    "row numbers alone": lambda data: data.batches(100, bw.ROW),
    "in order": lambda data: data.batches(400, FIXED, shuffle=False),
    "a rank of a split": lambda data: data.split(0.7, 0.3, stratify="kind")[0].batches(9, FIXED, rank=1, world_size=4),
    "weights": lambda data: data.batches(100, FIXED, weights=bw.Balanced("kind"), seed=3),
    "varying": lambda data: data.batches(100, ("y", "grid", *PADDED)),
    "a subset of varying": lambda data: data.subset([1000, 332, 333, 0, 666, 667]).batches(2, ("grid", *PADDED)),
    "buckets": lambda data: data.batches(50, PADDED, bucket_by="tokens", bucket_rows=300),
    "buckets of fixed": lambda data: data.batches(50, FIXED, bucket_by="tokens", bucket_rows=300),
    "windows": lambda data: data.windows(5, within="episode").batches(100, ("y", *PADDED)),
    "windows over all parts": lambda data: data.windows(700, 100).batches(1, "y"),
    "packs": lambda data: data.packed("tokens", 64).batches(30, PADDED),
    "concatenated packs": lambda data: data.packed("tokens", 64, "concatenate").batches(30, PADDED),
    "a mixture": lambda data: bw.mix({"a": data, "b": data.subset(range(300, 700))}).batches(100, ("y", bw.PART)),
    "joined windows": lambda data: bw.concat(data.windows(3), data.windows(3, 2)).batches(100, ("y", *PADDED)),
}


@pytest.fixture
def both(servers, transport):
    whole, parts = servers
    return lambda name: (bw.connect(whole, name), bw.connect(parts[::-1], name, transport=transport))


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["all", "photos", "large rows", "many"])
def test_the_description_is_the_wholes(servers, name):
    whole, parts = (bw.connect(addresses, name)._remote.description for addresses in servers)
    for fact in ("name", "schema", "fingerprint", "varying_fingerprint", "bounds", "left_out", "part"):
        assert getattr(parts, fact) == getattr(whole, fact)


@pytest.mark.parametrize("kind", STREAMS)
def test_batches_are_equal_and_a_state_moves_both_ways(both, kind):
    whole, parts = both("all")
    expected = STREAMS[kind](whole)
    expected = [*expected, *expected]
    for first, second in (whole, parts), (parts, whole):
        stream, resumed = STREAMS[kind](first), STREAMS[kind](second)
        taken = list(itertools.islice(stream, 2))  # a single one would be a peek
        resumed.load_state_dict(stream.state_dict())
        assert_equal([*taken, *resumed, *resumed], expected)


def test_reading_and_indexing(both):
    whole, parts = both("all")
    assert parts.read(bw.Field("note", str)) == [f"row {row}" for row in range(len(whole))]
    assert_equal(parts.read(FIXED), whole.read(FIXED))
    assert_equal(parts.subset([]).read((*FIXED, "tokens")), whole.subset([]).read((*FIXED, "tokens")))
    assert_equal(parts.mean_std("tokens", None), whole.mean_std("tokens", None))
    for row in (0, 332, 333, 666, 667, -1):
        assert_equal([parts[row][name] for name in ("y", "grid")], [whole[row][name] for name in ("y", "grid")])


def test_photos_with_their_names_and_classes(both):
    whole, parts = both("photos")
    assert parts.fields["label"].classes == ["x", "y", "z"]
    fields = (bw.Field("image", layout="list"), "label", bw.NAME)
    for (*ours, our_names), (*theirs, names) in zip(parts.batches(3, fields), whole.batches(3, fields), strict=True):
        assert_equal(ours, theirs)
        assert our_names == names


def test_rows_larger_than_a_frame(both):
    whole, parts = both("large rows")
    assert_equal(list(parts.batches(2, "x")), list(whole.batches(2, "x")))


def test_a_batch_with_more_rows_than_a_call_takes(both):
    whole, parts = both("many")
    assert_equal(list(parts.batches(900_000, "y")), list(whole.batches(900_000, "y")))


def test_workers_and_pickles(both):
    whole, parts = both("all")
    stream = pickle.loads(pickle.dumps(parts)).batches(100, FIXED)
    loader = torch.utils.data.DataLoader(stream, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert_equal(list(map(tuple, loader)), list(whole.batches(100, FIXED)))


def test_a_part_may_have_replicas(servers):
    _, parts = servers
    data = bw.connect([*parts, parts[1].replace("127.0.0.1", "localhost")], "all")
    assert np.array_equal(data.read("y"), np.arange(len(data)))
    assert data.batches(1, "y").transport == "shared-memory"
