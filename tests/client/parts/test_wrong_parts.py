"""Servers that do not make up one dataset, at `connect` and later."""

import contextlib

import numpy as np
import pytest

import batchwell as bw
from tests.support import free_address, numbered

ROWS = 150_000  # "x" has pieces of 65,536 rows, and "y" of 131,072
UNSHARED_ROW = 70_000  # only part 1/3 reads its "x"


def changed(row):
    arrays = numbered(ROWS)
    arrays["x"][row, 2] += 1
    return arrays


ODD = {  # what the odd server holds as part 1/3, and what `connect` then says
    "rows": (numbered(ROWS + 1), "is not of the same dataset as .*: it has another number of rows"),
    "types": ({**numbered(ROWS), "y": np.arange(ROWS, dtype=np.int32)}, "its field 'y' is missing, extra, or of"),
    "values": ({name: -values for name, values in numbered(ROWS).items()}, "read other values than the other servers"),
    "hashed by part 0": (changed(65_000), "read different values for the same rows"),
}


@pytest.fixture(scope="module")
def cluster():
    """Three parts, and a fourth server that holds other data as part 1/3 under each name."""
    good = dict.fromkeys([*ODD, "middle"], numbered(ROWS))
    odd = {name: arrays for name, (arrays, _) in ODD.items()} | {"middle": changed(UNSHARED_ROW)}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(bw.serve(datasets, device="cpu", part=f"{index}/3")).address
            for datasets, index in [(good, 0), (good, 1), (good, 2), (odd, 1)]
        ]


@pytest.mark.parametrize("name", ODD)
def test_a_foreign_part_is_named(cluster, name):
    first, _, last, odd = cluster
    with pytest.raises(bw.DatasetChanged, match=rf"{odd} \(part 1/3 of .*{ODD[name][1]}"):
        bw.connect([odd, first, last], name)


def test_a_part_that_is_doubled_with_other_values_is_named(cluster):
    with pytest.raises(bw.DatasetChanged, match=f"{cluster[1]} and {cluster[3]} both serve part 1/3, with different"):
        bw.connect(cluster, "middle")


def test_one_changed_value_refuses_a_saved_state(cluster):
    first, middle, last, odd = cluster
    state = bw.connect([first, middle, last], "middle").batches(1).state_dict()
    with pytest.raises(ValueError, match="The state is from other data"):
        bw.connect([first, odd, last], "middle").batches(1).load_state_dict(state)


def test_a_missing_part_is_named(cluster):
    with pytest.raises(bw.ServerUnavailable, match=r"'rows' is missing parts 0/3, 2/3\. Every server that was"):
        bw.connect(cluster[1], "rows", timeout=0)
    down = free_address()
    with pytest.raises(bw.ServerUnavailable, match=f"'rows' is missing part 2/3; {down}: connection refused"):
        bw.connect([*cluster[:2], down], "rows", timeout=0)


def test_a_part_that_is_doubled_in_anothers_place_is_named_at_once(cluster):
    again = cluster[1].replace("127.0.0.1", "localhost")
    with pytest.raises(
        bw.BatchwellError, match=f"missing part 2/3, and part 1/3 is doubled, on {cluster[1]} and {again}"
    ):
        bw.connect([*cluster[:2], again], "rows", timeout=600)


def test_another_number_of_parts_or_a_whole_dataset_is_named(cluster, address):
    with bw.serve({"rows": numbered(ROWS), "small": numbered(1000)}, device="cpu", part="1/2") as half:
        with pytest.raises(bw.DatasetChanged, match=f"{half.address} .* it is cut into another number of parts"):
            bw.connect([half.address, cluster[0], cluster[2]], "rows")
        with pytest.raises(bw.DatasetChanged, match=f"{address} serves a whole dataset"):
            bw.connect([address, half.address], "small")


def test_a_lost_part_is_named_and_must_come_back_with_the_same_values(cluster):
    address = free_address()
    with bw.serve({"middle": numbered(ROWS)}, device="cpu", part="1/3", listen=address):
        data = bw.connect([cluster[0], address, cluster[2]], "middle", transport="wire", timeout=0)
    with pytest.raises(bw.ServerUnavailable, match=f"'middle' is missing part 1/3; {address}"):
        data.read()
    with (
        bw.serve({"middle": changed(UNSHARED_ROW)}, device="cpu", part="1/3", listen=address),
        pytest.raises(bw.DatasetChanged, match=f"For part 1/3, {address} serves other data"),
    ):
        data.read()


def test_a_part_that_is_removed_is_waited_for_until_it_is_added_again(cluster):
    with bw.serve({"middle": numbered(ROWS)}, device="cpu", part="1/3") as server:
        data = bw.connect([cluster[0], server.address, cluster[2]], "middle", transport="wire", timeout=0)
        server.remove("middle")
        with pytest.raises(bw.ServerUnavailable, match=f"missing part 1/3; {server.address} has no part of it"):
            data.read()
        server.add("middle", numbered(ROWS))
        assert np.array_equal(data.read("y"), numbered(ROWS)["y"])
