"""Rows at once, outside any epoch."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwell.client.batch.defaults import available_fields, every_field, unpadded_names
from batchwell.client.batch.sample import as_sample
from batchwell.client.batch.template import Template
from batchwell.client.devices import CPU, current_stream, gpu_uuid_of
from batchwell.client.fields import Field, FieldInfo, Lengths, torch_dtype
from batchwell.client.gather import Block, Projection, source_for, span_source_for
from batchwell.client.link.channels import Interrupted
from batchwell.client.ragged import Ragged
from batchwell.client.rows.joined import Joined, Origin
from batchwell.client.rows.selection import Selection, as_array
from batchwell.client.rows.spans import STORED_ROWS, View, row_shape
from batchwell.protocol.sampling.order import Indices
from batchwell.protocol.schema import AnySpec, Kind, VaryingSpec
from batchwell.protocol.segments import Rows, as_rows

_PIECE_BYTES = 16 << 20
_PIECE_ROWS = 1 << 20


class Reader:
    """Reads a dataset's rows as a stream would give them, in one batch."""

    def __init__(self, remote: Origin, view: View | None = None) -> None:
        self._remote = remote
        self._view = view or STORED_ROWS
        # The template of every field is kept, since indexing needs it for every sample.
        self._every_field: dict[tuple[torch.device, torch.Stream | None], Template] = {}

    def fields(self) -> dict[str, FieldInfo]:
        infos = {}
        for name, spec in available_fields(self._remote.description, self._view).items():
            shape = row_shape(spec, self._view)
            sample_rate = spec.sample_rate if isinstance(spec, VaryingSpec) else None
            infos[name] = FieldInfo(shape, torch_dtype(spec.delivered), list(spec.classes or ()) or None, sample_rate)
        return infos

    def batch(self, rows: range | Rows, fields: Any, device: torch.device) -> Any:
        template = Template(fields, self._remote, device, self._view)
        return template.assemble(self._leaves(template, rows, device))

    def samples(self, rows: range | Rows, device: torch.device) -> Any:
        """Every field of these rows."""
        template = self._template_of_every_field(device)
        return template.assemble(self._leaves(template, rows, device))

    def sample(self, row: int, device: torch.device) -> Any:
        template = self._template_of_every_field(device)
        leaves = self._leaves(template, range(row, row + 1), device)
        sample = template.assemble([values[0] if type(values) is list else values.squeeze_(0) for values in leaves])
        return as_sample(sample, self._unpadded_names) if self._unpadded_names else sample

    @functools.cached_property
    def _unpadded_names(self) -> frozenset[str]:
        return unpadded_names(self._remote.description, self._view)

    def pieces(self, rows: range | Rows, field: Field) -> Iterator[Tensor | Ragged]:
        """One field on the CPU, a few megabytes at a time and without padding."""
        if field.dtype is str:
            raise TypeError(f"Field({field.name!r}, str) gives strings, where numbers are needed.")
        template = Template(field, self._remote, CPU, self._view)
        if self._view.window_size and isinstance(template.specs[0], VaryingSpec):
            raise ValueError(
                f"{field.name!r} varies in size. Measure it on the rows that these windows were made from."
            )
        return self._pieces(template, rows)

    def stored_pieces(self, rows: range | Rows, spec: AnySpec) -> Iterator[NDArray[Any]]:
        """A field's exact values or its texts, in the same way, for telling rows apart."""
        if not isinstance(spec, VaryingSpec):
            return map(as_array, self.pieces(rows, Field(spec.name, torch_dtype(spec.dtype))))
        if spec.kind is not Kind.TEXT:
            raise ValueError(f"{spec.name!r} varies in size. Name a field that labels each row, such as an episode's.")
        texts = self._pieces(Template(Field(spec.name, str), self._remote, CPU, self._view), rows)
        return (np.array(each, object) for each in texts)

    def _pieces(self, template: Template, rows: range | Rows) -> Iterator[Any]:
        at_once = _PIECE_BYTES // max(template.row_bytes(8), 1) + 1
        for start in range(0, len(rows), at_once):
            yield template.convert(self._gather(template, rows[start : start + at_once], CPU))[0]

    def sizes(self, name: str, rows: range | Rows) -> Rows:
        """The sizes of these served rows of a varying field, of shape (rows, varying axes)."""
        remote, spec = self._remote, self._remote.description.field_named(name)
        if not isinstance(spec, VaryingSpec):
            raise ValueError(f"The samples of {name!r} do not vary in size: all have shape {spec.shape}.")

        def attempt(part: range | Rows) -> Rows:
            if isinstance(remote, Joined):
                return as_array(self.batch(part, Lengths(name), CPU)).reshape(len(part), -1)
            source = span_source_for(remote.route(None, quiet=True), remote.description, CPU, Projection())
            return cast(Rows, source.locate(spec, as_rows(part)).sizes)

        sizes = np.empty((len(rows), len(spec.varying_axes)), np.int64)
        for start in range(0, len(rows), _PIECE_ROWS):
            part = slice(start, start + _PIECE_ROWS)
            sizes[part] = remote.retry(functools.partial(attempt, rows[part]))
        return sizes

    def classes(self, selection: Selection, name: str) -> Indices:
        """A code for each selected row, which numbers the field's distinct values in ascending order."""
        if not isinstance(name, str):
            raise TypeError(f"Classes are given by the name of a field, not by {type(name).__name__}.")
        spec = self._view.spec(self._remote.description.field_named(name))
        if isinstance(spec, VaryingSpec) or spec.row_bytes != spec.dtype.itemsize:
            raise ValueError(f"Classes need one value for each row, but a sample of {name!r} has shape {spec.shape}.")
        template = Template(Field(name, torch_dtype(spec.dtype)), self._remote, CPU, self._view)
        values = as_array(self._gather(template, selection.rows, CPU).columns[0]).reshape(-1)
        classes, codes = np.unique(values, return_inverse=True)
        if values.dtype.kind == "f" and len(classes) > len(values) / 2 and (classes != classes.round()).any():
            raise ValueError(
                f"{name!r} has {len(classes):,} different values in {len(values):,} rows, so they are measurements "
                "and not classes. Name the field of labels."
            )
        return codes

    def _template_of_every_field(self, device: torch.device) -> Template:
        key = device, None if device is CPU else current_stream(device)  # its constants are uploaded on that stream
        if key not in self._every_field:
            fields = every_field(self._remote.description, self._view)
            self._every_field[key] = Template(fields, self._remote, device, self._view)
        return self._every_field[key]

    def _leaves(self, template: Template, rows: range | Rows, device: torch.device) -> Sequence[Any]:
        (leaves,) = template.split(template.convert(self._gather(template, rows, device)), [len(rows)])
        return leaves

    def _gather(self, template: Template, rows: range | Rows, device: torch.device) -> Block:
        remote = self._remote

        def attempt() -> Block:
            route = remote.route(gpu_uuid_of(device), quiet=True)
            return source_for(route, remote.description, device, template.projection).gather(template.columns, rows)

        try:
            return attempt()  # without the cost of `retry`, which shows when every sample is indexed
        except Interrupted:
            return remote.retry(attempt)
