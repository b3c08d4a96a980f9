"""Putting the columns of several parts' rows together, each row in its place, without waiting for a GPU."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from batchwell.client import host_memory
from batchwell.client.devices import upload
from batchwell.client.ragged import Ragged, as_words, span_index
from batchwell.protocol.segments import Rows
from batchwell.protocol.segments.spans import copy_spans, offsets_of, put_rows


class Interleaving:
    """`places` says where each part's rows go. Together they name every place once."""

    def __init__(self, places: Sequence[Rows], device: torch.device) -> None:
        self._places = places
        self._device = device
        self._rows = sum(map(len, places))

    def fixed(self, parts: Sequence[Tensor]) -> Tensor:
        first = parts[0]
        if len(parts) == 1:
            return first
        if not first.is_cpu:
            return torch.cat([as_words(part) for part in parts]).index_select(0, self._order_on_gpu).view(first.dtype)
        joined = host_memory.empty((self._rows, *first.shape[1:]), first.dtype)
        for places, part in zip(self._places, parts, strict=True):
            put_rows(host_memory.as_bytes(joined), places, host_memory.as_bytes(part))
        return joined

    def varying(self, parts: Sequence[Ragged]) -> Ragged:
        if len(parts) == 1:
            return parts[0]
        window = sum(map(len, parts)) // self._rows  # the samples in a row
        order = (self._order[:, None] * window + np.arange(window)).ravel()
        counts = np.concatenate([part.counts for part in parts])
        starts, counts = offsets_of(counts)[order], counts[order]
        values = _spans_of([part.values for part in parts], starts, counts)
        sizes = np.concatenate([part.sizes for part in parts])[order]
        return Ragged(values, offsets_of(counts), sizes, parts[0].shape, self._pack_pieces(parts))

    def _pack_pieces(self, parts: Sequence[Ragged]) -> Rows | None:
        if all(part.pieces is None for part in parts):
            return None
        pieces, owners = [], []
        for places, part in zip(self._places, parts, strict=True):
            own = part.counts if part.pieces is None else part.pieces[part.pieces > 0]
            pieces.append(own)
            owners.append(places[part.offsets.searchsorted(offsets_of(own)[:-1], side="right") - 1])
        return np.concatenate(pieces)[np.concatenate(owners).argsort(kind="stable")]

    @cached_property
    def _order(self) -> Rows:
        """For each place, its row among the parts' rows end to end."""
        order = np.empty(self._rows, np.int64)
        order[np.concatenate(self._places)] = np.arange(self._rows)
        return order

    @cached_property
    def _order_on_gpu(self) -> Tensor:
        return upload(torch.from_numpy(self._order), self._device)


def _spans_of(parts: list[Tensor], starts: Rows, counts: Rows) -> Tensor:
    """Spans of flat tensors that are taken end to end."""
    first, total = parts[0], int(counts.sum())
    if not total:
        return first
    if not first.is_cpu:
        return torch.cat([as_words(part) for part in parts])[span_index(starts, counts, first.device)].view(first.dtype)
    values = np.concatenate([host_memory.as_bytes(part) for part in parts if len(part)])
    spans = host_memory.empty((total,), first.dtype)
    copy_spans(values, starts, counts, host_memory.as_bytes(spans))
    return spans
