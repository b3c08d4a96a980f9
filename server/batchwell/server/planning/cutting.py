"""Cutting one part out of a plan.

Every server plans the whole source, so that all agree on classes, types and layouts, and then stores its own rows.
"""

from dataclasses import replace

import numpy as np

from batchwell.protocol.errors import InputError
from batchwell.protocol.names import Names
from batchwell.protocol.parts import rows_of_part
from batchwell.protocol.schema import Schema
from batchwell.server.planning.extents import Extents
from batchwell.server.planning.plan import Plan
from batchwell.server.settings import PartNumber


class Cut:
    """A part as a dataset of its own, and where it lies in the whole."""

    def __init__(self, plan: Plan, part: PartNumber) -> None:
        total = plan.schema.rows
        if part.count > total:
            raise InputError(
                f"--part {part}: {plan.name!r} has {total:,} row{'s' * (total != 1)}, too few for {part.count:,} "
                "parts. Use fewer parts, or serve it whole on a server of its own."
            )
        self.plan, self.part = plan, part
        self.rows = rows = rows_of_part(part.index, part.count, total)
        self._whole_extents = {field.spec.name: field.extents for field in plan.fields if field.extents}
        # By column of values, fixed or varying: those of its rows that the part has.
        self.spans = dict.fromkeys(plan.schema.by_name, rows)
        for spec in plan.schema.varying:
            offsets = self._whole_extents[spec.name].offsets
            self.spans[spec.values.name] = range(int(offsets[rows.start]), int(offsets[rows.stop]))
        varying = (replace(spec, value_count=len(self.spans[spec.values.name])) for spec in plan.schema.varying)
        self.schema = Schema(len(rows), plan.schema.fields, tuple(varying))

    def byte_edges(self, column: str) -> list[int]:
        """Where each part starts in a column of values, and then where the last one ends."""
        schema, count = self.plan.schema, self.part.count
        edges = [rows_of_part(index, count, schema.rows).start for index in range(count + 1)]
        for spec in schema.varying:
            if spec.values.name == column:
                edges = self._whole_extents[spec.name].offsets[edges].tolist()
        return [edge * schema.columns[column].row_bytes for edge in edges]

    def extents(self, field: str) -> Extents:
        whole, rows = self._whole_extents[field], self.rows
        offsets = whole.offsets[rows.start : rows.stop + 1]
        sizes = None if whole.sizes is None else whole.sizes[rows.start : rows.stop]
        return replace(whole, offsets=offsets - offsets[0], sizes=sizes)

    def names(self) -> Names:
        if not (data := self.plan.names.data):
            return Names()
        starts = np.append(0, np.flatnonzero(np.frombuffer(data, np.uint8) == 0) + 1)
        return Names(data[starts[self.rows.start] : starts[self.rows.stop]])
