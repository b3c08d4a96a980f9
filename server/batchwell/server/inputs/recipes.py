"""From SOURCEs, or the values given to `serve()`, to one recipe a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchwell.server.plan import Recipe
from batchwell.server.readers.options import ReadOptions


def recipes_from_sources(
    sources: Sequence[str], options: ReadOptions, overrides: Mapping[str, ReadOptions] = {}
) -> list[Recipe]:
    raise NotImplementedError


def recipes_from_values(datasets: Mapping[str, Any], options: ReadOptions) -> list[Recipe]:
    raise NotImplementedError
