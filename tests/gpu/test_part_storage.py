"""Parts of a dataset, stored on a GPU."""

import numpy as np
import pytest

from batchwell.protocol.description import Location
from batchwell.server.planning.plan import DatasetSpec
from tests.server.parts import check_parts
from tests.server.storage.datasets import spec_of
from tests.server.varying import lists, plan_of, shard, texts

pytestmark = pytest.mark.gpu


def test_narrow_tiles_and_pieces_that_cross_the_edges_of_parts():
    values = np.random.default_rng(0).integers(0, 256, (2501, 7, 143), np.uint8)
    _, parts = check_parts(spec_of({"x": values}, seed=4), device="cuda:0")
    assert {part.placements[0].location for part in parts} == {Location.GPU}


def test_varying_fields_with_a_part_of_no_values_start_from_the_cache(tmp_path):
    arrays = {"y": np.arange(4), "x": lists(), "text": texts(b"", b"", b"\xc3\xa9", b"a")}
    spec = DatasetSpec("d", lambda: plan_of(shard(**arrays)), origin="d")
    written = check_parts(spec, 2, device="cuda:0", cache_dir=tmp_path)
    assert check_parts(spec, 2, device="cuda:0", cache_dir=tmp_path) == written
