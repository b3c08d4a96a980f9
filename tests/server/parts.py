"""Storing a dataset whole and in parts, and checking that a trainer could join the parts into the whole."""

from contextlib import ExitStack

import numpy as np

from batchwell.protocol.fingerprint import fingerprints_of
from batchwell.server.planning import ReadOptions, specs_from_sources, specs_from_values
from batchwell.server.settings import PartNumber
from tests.server.storage.datasets import contents, stored


def spec(*sources, **options):
    (found,) = specs_from_sources(list(map(str, sources)), ReadOptions.parse(**options))
    return found


def spec_of_value(value, **options):
    (found,) = specs_from_values({"d": value}, ReadOptions.parse(**options))
    return found


def parts_of(whole, count):
    return [whole.for_part(PartNumber(index, count)) for index in range(count)]


def check_parts(whole, count=3, device="cpu", **options):
    """Returns the descriptions of the whole and of its parts."""
    with ExitStack() as stack:
        [reference] = stack.enter_context(stored([whole], device="cpu"))
        parts = [stack.enter_context(stored([each], device=device, **options))[0] for each in parts_of(whole, count)]
        _check_values(reference, parts)
        _check_hashes(reference.description, parts)
        return reference.description, [part.description for part in parts]


def _check_values(reference, parts):
    schema = reference.description.schema
    expected, found = contents(reference), list(map(contents, parts))
    offsets = {field.offsets.name for field in schema.varying}
    for name in schema.columns:
        if name in offsets:
            own = [np.frombuffer(each[name], np.int64) for each in found]
            assert all(each[0] == 0 for each in own)
            joined = np.cumsum(np.concatenate([[0], *map(np.diff, own)])).tobytes()
        else:
            joined = b"".join(each[name] for each in found)
        is_equal = joined == expected[name]  # pytest would take minutes to show the difference
        assert is_equal, name
    assert b"".join(part.names.data for part in parts) == reference.names.data
    for index, part in enumerate(parts):
        own = part.description
        assert (own.part.index, own.part.count, own.part.total_rows) == (index, len(parts), schema.rows)
        assert (own.schema.rows, own.schema.fields) == (len(own.part.rows), schema.fields)
        assert [each.spreads for each in own.schema.varying] == [each.spreads for each in schema.varying]
        assert own.names == part.names.info


def _check_hashes(whole, parts):
    digests = {name: b"".join(part.part_digests[name] for part in parts) for name in whole.schema.columns}
    assert fingerprints_of(whole.schema, digests) == (whole.fingerprint, whole.varying_fingerprint)
    infos = [part.description.part for part in parts]
    assert len({info.source_hash for info in infos}) == 1
    assert all(infos[other].overlaps[info.index] == each for info in infos for other, each in info.overlaps.items())
