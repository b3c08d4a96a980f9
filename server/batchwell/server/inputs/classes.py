"""Class codes."""

import itertools
from collections.abc import Iterable

from batchwell.protocol.schema import Schema


def class_warnings(datasets: Iterable[tuple[str, Schema]]) -> list[str]:
    """Warn where same-named class fields of two datasets overlap but differ."""
    warnings = []
    for (name, schema), (other_name, other_schema) in itertools.combinations(datasets, 2):
        for field in schema.fields:
            other = other_schema.by_name.get(field.name)
            if other and field.classes and other.classes and field.classes != other.classes:
                warnings.append(f"{field.name!r} has other classes in {name!r} than in {other_name!r}.")
    return warnings
