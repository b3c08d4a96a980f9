"""Parts of a dataset: end to end they are the whole, and their hashes tell a trainer so."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from batchwell.protocol.errors import BatchwellError, InputError
from batchwell.server.planning.extents import measure
from batchwell.server.planning.plan import DatasetSpec
from batchwell.server.settings import PartNumber
from tests.server import varying
from tests.server.parts import check_parts, parts_of, spec, spec_of_value
from tests.server.storage.datasets import every_dtype, plan_with_reader, schema_of, spec_of, stored
from tests.server.writers import counting, write_images

MIB = 1 << 20


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def info_of(whole, index, count=3, **options):
    with stored([whole.for_part(PartNumber(index, count))], device="cpu", **options) as [part]:
        return part.description.part


@pytest.mark.parametrize(("count", "seed"), [(1, 0), (2, None), (3, 1), (5, 2)])
def test_every_type_and_shape_in_any_order_of_tiles(count, seed):
    check_parts(spec_of(every_dtype(), seed=seed), count)


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((3 * MIB,), 3),  # every part starts a piece
        ((3 * MIB + 5,), 3),
        ((2501, 1001), 2),
        ((1200, 1001), 7),  # a piece spans several parts, and most parts start none
        ((3, MIB + 7), 3),  # a row is larger than a piece
    ],
)
def test_pieces_of_the_fingerprint_cross_the_edges_of_parts(shape, count):
    check_parts(spec_of({"x": noise(*shape)}, seed=3), count)


def test_a_part_can_lie_on_disk(tmp_path):
    check_parts(spec_of({"x": noise(2501, 7, 143)}, seed=4), device="disk", cache_dir=tmp_path)


@pytest.mark.parametrize("count", [2, 4])
def test_lists_text_and_encoded_images_with_parts_that_have_no_values(count):
    shard = varying.shard(
        tokens=varying.lists(),
        text=varying.texts(b"", b"", b"one", b"two"),
        photo=varying.encoded([b"a", b"bcd", b"ef", b"g"], [(1, 2), (3, 4), (5, 6), (7, 8)]),
        y=np.arange(4),
    )
    _, parts = check_parts(DatasetSpec("d", lambda: varying.plan_of(shard)), count)
    assert parts[0].schema.all_fields["text"].value_count == 0


def test_offsets_of_several_pieces_and_the_last_offset():
    lengths = noise(2 * MIB // 8) % 3  # so that the last offset starts a piece
    shard = varying.shard(block=MIB, tokens=varying.lists([noise(int(lengths.sum()))], sizes=lengths.tolist()))
    check_parts(DatasetSpec("d", lambda: varying.plan_of(shard)))


@pytest.mark.parametrize("is_held", [True, False])
def test_columns_that_are_paired_in_another_order(is_held, monkeypatch):
    monkeypatch.setattr("batchwell.server.storage.varying._MOST_HELD_BYTES", 512 * MIB * is_held)
    random = np.random.default_rng(1)
    samples = [noise(length) for length in random.integers(0, 3, 90) * 9000]
    shards = [
        varying.shard(block=7, x=noise(45, 30_000) + half, a=np.arange(45) + half, b=-np.arange(45)) for half in (0, 1)
    ]
    lists = varying.shard(block=20_000, tokens=varying.lists(samples, "uint8"))
    plan, order = varying.plan_of(shards, lists, stack="ab=a,b"), random.permutation(90)

    def reordered(field):
        columns = tuple(replace(column, order=order) for column in field.columns)
        return replace(field, columns=columns, extents=field.extents and measure(columns[0]))

    check_parts(DatasetSpec("d", lambda: replace(plan, fields=tuple(map(reordered, plan.fields)))))


def test_classes_and_types_are_those_of_the_whole(here):
    (here / "a.csv").write_text("x,y\n1,cat\n2,cat\n")
    (here / "b.csv").write_text("x,y\n2.5,dog\n3,ant\n")
    _, parts = check_parts(spec("d=*.csv"), 2)
    assert parts[0].schema.by_name["y"].classes == ("ant", "cat", "dog")
    assert parts[0].schema.by_name["x"].dtype.is_floating


def test_a_copy_elsewhere_has_the_same_hashes_and_other_data_has_not(here):
    values = counting(30, 4)
    changed = values.copy()
    changed[10, 0] = -1
    for name, each in {"a": values, "copy": values, "changed": changed, "longer": counting(31, 4)}.items():
        os.mkdir(name)
        np.save(f"{name}/x.npy", each)
    first, second = (info_of(spec("a/x.npy"), index) for index in (0, 1))
    assert info_of(spec("other=copy/x.npy"), 1) == second
    assert first.overlaps[1] == second.overlaps[0] != info_of(spec("changed/x.npy"), 1).overlaps[0]
    assert info_of(spec("longer/x.npy"), 1).source_hash != second.source_hash


def test_the_source_hash_covers_the_names_and_sizes_of_other_parts_files(here):
    write_images("a/{}.png", range(6))
    for name in ("renamed", "edited"):
        shutil.copytree("a", name)
    os.rename("renamed/5.png", "renamed/6.png")
    with open("edited/5.png", "wb") as file:
        Image.fromarray(noise(4, 4)).save(file, "png")
    hashes = {info_of(spec(name), 0).source_hash for name in ("a", "renamed", "edited")}
    assert len(hashes) == 3


def test_the_source_hash_covers_options_arrays_and_the_names_of_shards(here):
    """Each pair is equal in its schema, its files' sizes and the rows that two servers read."""

    def differ(one, other):
        return info_of(one, 0).source_hash != info_of(other, 0).source_hash

    write_images("a/{}.png", range(6))
    crop, pad = (spec("a", image_size="4x4", image_fit=fit) for fit in ("crop", "pad"))
    assert differ(crop, pad)
    assert not differ(crop, spec("a", image_fit="crop", image_size=(4, 4), skip_bad=False))

    np.savez("labels.npz", raw=np.arange(9), cleaned=np.arange(9))
    assert differ(spec("d/y=labels.npz:raw"), spec("d/y=labels.npz:cleaned"))

    for folder, numbers in {"shards": "012", "copy": "012", "others": "013"}.items():
        os.mkdir(folder)
        for number in numbers:
            np.save(f"{folder}/{number}.npy", np.arange(9))
    assert differ(spec("d=shards/*.npy"), spec("d=others/*.npy"))
    assert not differ(spec("d=shards/*.npy"), spec("d=copy/*.npy"))
    assert not differ(spec("d=shards/0.npy"), spec("d=copy/1.npy"))


def test_parts_share_a_cache_folder_and_restart_without_their_source(here):
    np.save("x.npy", noise(2501, 1001))
    whole = spec("x.npy")
    _, written = check_parts(whole, cache_dir=here / "cache")
    with stored([whole], device="cpu", cache_dir=here / "cache"):
        assert len(os.listdir("cache")) == 4
    for part, before in zip(parts_of(replace(whole, plan=pytest.fail), 3), written, strict=True):
        with stored([part], device="cpu", cache_dir=here / "cache") as [again]:
            assert again.description == before
    check_parts(whole, cache_dir=here / "cache")  # the digests too

    check_parts(whole, 2, cache_dir=here / "cache")  # these take the place of 0/3 and 1/3
    assert len(os.listdir("cache")) == 4


def test_more_parts_than_rows_are_refused():
    with pytest.raises(InputError, match=r"--part 0/3: 'd' has 2 rows, too few for 3 parts\. Use fewer parts"):
        info_of(spec_of_value(np.arange(2)), 0)


def test_a_reader_that_stops_at_the_edge_of_the_part_fails_the_load():
    values = np.arange(30)

    def read(buffers):
        buffers["x"].put((slice(0, 10),), values[:10])

    whole = DatasetSpec("d", lambda: plan_with_reader("d", schema_of({"x": values}), read))
    with pytest.raises(BatchwellError, match="gave 80 of its 240 bytes"):
        info_of(whole, 0)


def test_what_loading_counts_is_not_said_of_the_whole(here):
    (here / "a.csv").write_text("x,y\n1.5,1\n,2\n2.5,3\n")
    with stored(parts_of(spec("a.csv"), 3)[1:2], device="cpu") as [part]:
        assert "In what was read for this part: 'x' has 1 missing value, stored as NaN." in part.notes
