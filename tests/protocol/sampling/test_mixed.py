import numpy as np
import pytest

from batchwell.protocol.sampling.mixed import MOST_ROWS, Mixed, MixedPart
from batchwell.protocol.sampling.order import MOST_SORTED, derive_key, shuffled
from batchwell.protocol.sampling.steps import Cursor, EpochShard

THREE = {"web": MixedPart(5, 0.6), "code": MixedPart(3, 0.3), "books": MixedPart(100_000, 0.1)}


def parts_of(order, epoch, positions):
    ends = np.cumsum([part.rows for part in order.parts.values()])
    return ends.searchsorted(order.rows(epoch, positions), side="right")


def test_the_order_never_changes():
    first = Mixed(THREE, 1000, 7).rows(0, np.arange(16))
    assert first.tolist() == [4, 6, 2, 55513, 1, 3, 5, 0, 7, 2, 1, 5, 4, 37738, 3, 0]
    assert Mixed(THREE, 1000, 7).rows(2**40, np.arange(990, 1000)).tolist() == [2, 5, 4, 24879, 2, 0, 6, 3, 7, 1]
    assert Mixed(THREE, 1000, None).rows(0, np.arange(12)).tolist() == [0, 5, 1, 8, 2, 3, 6, 4, 7, 0, 1, 5]


@pytest.mark.parametrize("seed", range(40))
def test_every_part_is_within_two_rows_of_its_share_in_any_stretch_from_the_start(seed):
    random = np.random.default_rng(seed)
    count = random.integers(1, 40)
    weights = [random.random(count), random.lognormal(0, 4, count), 1.62 ** np.arange(count), np.ones(count)][seed % 4]
    order = Mixed({str(index): MixedPart(5000, weight) for index, weight in enumerate(weights)}, 700, None)
    parts = np.concatenate([parts_of(order, epoch, np.arange(700)) for epoch in range(4)])
    counts = (parts[:, None] == np.arange(count)).cumsum(0)
    assert np.abs(counts - np.arange(1, 2801)[:, None] * weights / weights.sum()).max() < 1.7
    assert list(order.drawn(Cursor(2, 300)).values()) == counts[1699].tolist()


@pytest.mark.parametrize("cursor", [Cursor(0, MOST_ROWS - 50), Cursor(2**62, 12345), Cursor(0, 0)])
def test_any_position_is_computed_alone_and_exactly(cursor):
    order = Mixed(THREE, MOST_ROWS, 0, start=Cursor(0, 20))  # the last cursor is before that
    positions = np.arange(cursor.position, cursor.position + 50)
    counts = np.array([list(order.drawn(Cursor(cursor.epoch, int(each))).values()) for each in positions])
    assert np.diff(counts, axis=0).argmax(1).tolist() == parts_of(order, cursor.epoch, positions)[:-1].tolist()
    assert order.rows(cursor.epoch, positions[::-7]).tolist() == order.rows(cursor.epoch, positions)[::-7].tolist()


def test_the_order_in_which_parts_are_listed_changes_no_turn():
    even = {name: part._replace(weight=1) for name, part in THREE.items()}
    forwards, backwards = Mixed(even, 99, 0), Mixed(dict(reversed(even.items())), 99, 0)
    assert (parts_of(forwards, 0, np.arange(99)) + parts_of(backwards, 0, np.arange(99)) == 2).all()


@pytest.mark.parametrize("size", [1, 300, MOST_SORTED, MOST_SORTED + 1])
def test_each_epoch_of_a_part_is_a_plain_shuffle_however_many_a_call_spans(size):
    epochs, seed = min(100_000 // size + 2, 400), derive_key("part 'a'", 7)
    expected = np.concatenate([shuffled(size, seed, 3 + epoch, np.arange(size)) for epoch in range(epochs)])
    order = Mixed({"a": MixedPart(size, 1, drawn=3 * size)}, len(expected), 7)
    for positions in (np.arange(len(expected)), np.arange(len(expected))[::-997]):
        assert np.array_equal(order.rows(0, positions), expected[positions])


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_a_ranks_positions_have_the_rows_that_they_have_in_the_whole_epoch(batch_size):
    order = Mixed(THREE, 10_003, 7, start=Cursor(1, 20))
    shard = EpochShard(len(order), batch_size, rank=4, world_size=5)  # whose last batch may be padding
    positions = shard.positions(0, 0, sum(shard.sizes(0, shard.count(0))))
    assert np.array_equal(order.rows(2, positions), order.rows(2, np.arange(len(order)))[positions])
