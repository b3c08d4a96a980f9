"""From what a user asks for (SOURCEs, arrays in memory, reading options) to plans that storage can load."""

from batchwell.server.inputs.classes import class_warnings
from batchwell.server.inputs.recipes import recipes_from_sources, recipes_from_values
from batchwell.server.readers.options import ReadOptions

__all__ = ["ReadOptions", "class_warnings", "recipes_from_sources", "recipes_from_values"]
