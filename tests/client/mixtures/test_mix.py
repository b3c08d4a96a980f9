import contextlib
import itertools
import json
import math
import multiprocessing
import pickle
import random
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import batchwell as bw
from batchwell.client.gather import runs
from tests.client.mixtures.parts import FIRST_IDS, SIZES
from tests.support import numbered

WEIGHTS = {"a": 0.5, "b": 0.3, "c": 0.2}


def ids(batches):
    return [each for batch in batches for each in batch.tolist()]


def assert_no_row_twice_before_all_once(seen):
    for name, size in SIZES.items():
        own = [each for each in seen if 0 <= each - FIRST_IDS[name] < size]
        for start in range(0, len(own), size):
            assert len(set(own[start : start + size])) == len(own[start : start + size])


def test_each_sample_has_its_own_parts_values(parts):
    subsets = {"c": parts["c"].subset(slice(100, None)), "a": parts["a"], "b": parts["b"]}
    blend = bw.mix(subsets, WEIGHTS, rows=250)
    batches = list(stream := blend.batches(32, (bw.PART, bw.ROW, "id", bw.Field("tokens", layout="list"))))
    assert (len(blend), len(stream), stream.dataset) == (250, 8, blend)
    assert torch.cat([batch[0] for batch in batches]).bincount().tolist() == [50, 125, 75]
    for part, row, id_, tokens in batches:
        assert part.dtype == torch.int64
        assert torch.equal(id_, torch.tensor([2000, 0, 1000])[part] + row)
        assert [each.tolist() for each in tokens] == [list(range(n, n + n * n % 13)) for n in id_.tolist()]


def test_by_default_an_epoch_has_every_row_once_and_each_epoch_another_order(parts):
    stream = bw.mix(parts).batches(50, "id")
    first, second = ids(stream), ids(stream)
    assert sorted(first) == sorted(second) == bw.concat(*parts.values()).read("id").tolist()
    assert second != first != ids(bw.mix(parts).batches(50, "id", seed=1))


def test_packs_mix_with_windows_of_a_stream_of_tokens(parts):
    with bw.serve({"text": {"tokens": np.arange(64, dtype=np.uint16)}}, device="cpu") as server:
        packs = parts["b"].packed("tokens", 16)
        blend = bw.mix({"text": bw.connect(server.address).windows(16, 16), "packs": packs}, {"text": 1, "packs": 1})
        fields = ("tokens", bw.Positions("tokens"), bw.Mask("tokens"))
        ((part, row, tokens, positions, mask),) = blend.batches(99, (bw.PART, bw.ROW, *fields))
    text = part == 0
    assert torch.equal(tokens[text], row[text, None] + torch.arange(16))
    assert (positions[text] == torch.arange(16)).all()
    assert mask[text].all()
    torch.testing.assert_close((tokens[~text], positions[~text], mask[~text]), packs.subset(row[~text]).read(fields))


@pytest.mark.parametrize("seed", range(8))
def test_shares_hold_and_no_row_comes_early_through_any_changes(parts, seed, monkeypatch):
    monkeypatch.setattr(runs, "_RUN_EPOCHS", 2)  # or each of these short streams would read hundreds of epochs ahead
    choose, state, seen = random.Random(seed), None, []
    weights, rows, since = WEIGHTS, None, 0
    for _ in range(8):
        if choose.random() < 0.7:
            names = choose.sample(list(parts), choose.randint(1, 3))
            weights = {name: choose.choice([0, 0.01, 1, 7]) * choose.random() for name in names} | {names[0]: 0.5}
            rows, since = choose.choice([None, 30, 500]), len(seen)
        blend, world_size = bw.mix({name: parts[name] for name in weights}, weights, rows), choose.randint(1, 3)
        batch_size, steps = choose.randint(1, 20), choose.randint(2, 12)
        streams = [
            blend.batches(batch_size, "id", seed=seed, pad="never", rank=rank, world_size=world_size)
            for rank in range(world_size)
        ]
        for stream in streams if state else ():
            stream.load_state_dict(state)
        while steps:
            for step in itertools.zip_longest(*streams, fillvalue=torch.empty(0)):
                seen += ids(step)
                state = json.loads(json.dumps(streams[0].state_dict()))
                if not (steps := steps - 1):
                    break
        for name in SIZES:
            counts = np.cumsum([each // 1000 == FIRST_IDS[name] // 1000 for each in seen[since:]])
            share = weights.get(name, 0) / sum(weights.values())
            assert np.abs(counts - share * np.arange(1, len(counts) + 1)).max() < 2
    assert_no_row_twice_before_all_once(seen)
    assert len(json.dumps(state)) < 1500


def test_a_resumed_run_gives_what_an_unbroken_one_does_also_after_a_change(parts):
    before = bw.mix(parts).batches(10, "id")
    batches = iter(before)
    next(batches), next(batches)
    stream, resumed = (bw.mix(parts, WEIGHTS).batches(size, "id") for size in (7, 30))
    stream.load_state_dict(before.state_dict())
    batches = iter(stream)
    next(batches), next(batches)
    resumed.load_state_dict(stream.state_dict())
    copied = pickle.loads(pickle.dumps(resumed))  # as for a spawned worker
    assert ids(resumed) + ids(resumed) == ids(copied) + ids(copied) == ids(batches) + ids(stream)


def test_a_change_repeats_no_row_of_passes_that_ran_side_by_side(parts):
    before, after = bw.mix(parts, rows=20).batches(2, "id"), bw.mix(parts, WEIGHTS, rows=10).batches(2, "id")
    pairs = zip(before, before, strict=True)
    seen = [each for _ in range(4) for each in ids(next(pairs))]
    after.load_state_dict(before.state_dict())
    seen += ids(after) + ids(after) + ids(after)
    assert len(set(seen)) == len(seen) == 30


def test_ranks_take_equal_steps(parts):
    streams = [bw.mix(parts, WEIGHTS, rows=25).batches(4, "id", rank=rank, world_size=3) for rank in range(3)]
    assert [len(list(stream)) for stream in streams] == [len(stream) for stream in streams] == [3, 3, 3]


def test_workers_give_the_same_batches_and_follow_a_change_made_before_they_start(parts):
    before = bw.mix(parts).batches(10, "id")
    list(before)
    alone, behind = (bw.mix(parts, WEIGHTS).batches(16, "id") for _ in range(2))
    for stream in (alone, behind):
        stream.load_state_dict(before.state_dict())
    loader = DataLoader(behind, batch_size=None, num_workers=2, persistent_workers=True)
    assert ids(loader) + ids(loader) == ids(alone) + ids(alone)
    list(before)
    with pytest.raises(bw.BatchwellError, match="before the loader starts"):
        behind.load_state_dict(before.state_dict())


def test_workers_that_were_starting_during_a_change_refuse_to_give_the_old_order(parts):
    before, stream = bw.mix(parts).batches(10, "id"), bw.mix(parts, WEIGHTS).batches(10, "id")
    before.set_epoch(1)
    loaded = multiprocessing.Event()
    loader = DataLoader(stream, None, num_workers=1, persistent_workers=True, worker_init_fn=lambda _: loaded.wait(60))
    iter(loader)
    stream.load_state_dict(before.state_dict())
    loaded.set()
    with pytest.raises(bw.BatchwellError, match="before the loader starts"):
        list(loader)


def test_a_run_behind_workers_can_change_between_epochs(parts):
    before, after = bw.mix(parts, rows=50).batches(10, "id"), bw.mix(parts, WEIGHTS).batches(16, "id")
    seen = ids(DataLoader(before, batch_size=None, num_workers=1))
    before.set_epoch(1)
    after.load_state_dict(before.state_dict())
    assert_no_row_twice_before_all_once(seen + ids(after))


def test_a_stateful_loader_resumes_but_cannot_change_the_weights(parts):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader(weights):
        return stateful.StatefulDataLoader(bw.mix(parts, weights).batches(16, "id"), batch_size=None, num_workers=1)

    first, second, changed = loader(WEIGHTS), loader(WEIGHTS), loader(None)
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(state := first.state_dict())
    assert ids(second) == ids(batches)
    changed.load_state_dict(state)
    with pytest.raises(ValueError, match="other weights, parts or rows"):
        list(changed)


def test_a_stream_goes_on_when_one_parts_server_returns(address, transport):
    def serve(**options):
        return bw.serve({"lost": numbered(50_000)}, device="cpu", **options)

    with contextlib.ExitStack() as stack:
        with serve() as server:
            parts = {"kept": bw.connect(address, "large"), "lost": bw.connect(server.address, transport=transport)}
            expected = torch.cat(list(bw.mix(parts, rows=600_000).batches(2000, "y")))
            batches = iter(bw.mix(parts, rows=600_000).batches(2000, "y"))
            first = next(batches)
        timer = threading.Timer(0.3, lambda: stack.enter_context(serve(listen=server.address)))
        timer.start()
        stack.callback(timer.join)
        assert torch.equal(torch.cat([first, *batches]), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": WEIGHTS | {"a": -1}}, "'a' must be finite and not negative, but is -1"),
        ({"weights": WEIGHTS | {"b": math.nan}}, "'b' must be finite"),
        ({"weights": WEIGHTS | {"b": math.inf}}, "'b' must be finite"),
        ({"weights": WEIGHTS | {"b": "1"}}, "'b' must be a number"),
        ({"weights": dict.fromkeys("abc", 0)}, "All weights are zero"),
        ({"weights": dict.fromkeys("abc", Fraction(1, 10**400))}, "All weights are zero"),
        ({"weights": WEIGHTS | {"d": 1}}, "part 'd'"),
        ({"weights": {"a": 1}}, r"none for \['b', 'c'\]"),
        ({"weights": [1, 2, 3]}, "by name"),
        ({"rows": 0}, "rows must be at least 1"),
    ],
)
def test_bad_arguments_are_named(parts, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bw.mix(parts, **arguments)


def test_bad_parts_are_named(parts):
    with pytest.raises(ValueError, match="no rows in part 'b'"):
        bw.mix(parts | {"b": parts["b"].subset([])})
    with pytest.raises(TypeError, match="by name"):
        bw.mix(list(parts.values()))
    with pytest.raises(TypeError, match="to one mix"):
        bw.mix({"inner": bw.mix(parts)})


def test_a_mixture_in_a_datasets_place_points_to_its_batches(parts):
    with pytest.raises(TypeError, match=r"\.batches\(\)"):
        list(DataLoader(bw.mix(parts), batch_size=4))


def test_another_streams_state_is_refused_and_changes_nothing(parts):
    stream, plain = bw.mix(parts).batches(10, "id"), parts["a"].batches(10, "id")
    state = stream.state_dict()
    for other, message in [
        (plain.state_dict(), "not a state from a mixture"),
        (bw.mix(parts, WEIGHTS).batches(10, "id", seed=1).state_dict() | {"position": 5}, "another seed"),
        (bw.mix(parts).batches(10, "id", shuffle=False).state_dict(), "another order"),
        (bw.mix({"a": parts["b"]}).batches(10, "id").state_dict(), "part 'a' is other data"),
        (state | {"mixture": {"rows": 224}}, "damaged"),
        (state | {"position": 225}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream.load_state_dict(other)
        assert stream.state_dict() == state
    with pytest.raises(ValueError, match="other data"):
        plain.load_state_dict(state)
