"""Giving a field of audio one type and one number of channels in all shards, as the files of one shard get."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.segments.spans import offsets_of
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.interface import Array, Contents, Varying
from batchwell.server.formats.tiles import Region, shape_of
from batchwell.server.formats.varying import put_values
from batchwell.server.planning.casting import common_type
from batchwell.server.planning.columns import Shard


def with_common_audio(shards: Sequence[Shard]) -> list[Shard]:
    """Shards that differ in rate, or in channels other than by being mono, are reported with other disagreements."""
    shards = list(shards)
    for name in dict.fromkeys(name for shard in shards for name in _audio_in(shard)):
        found = {index: audio[name] for index, shard in enumerate(shards) if name in (audio := _audio_in(shard))}
        dtype = common_type([array.dtype for array, _ in found.values()])
        widest = max((varying.shape for _, varying in found.values()), key=len)
        for index, (array, varying) in found.items():
            shape = max(varying.shape, widest, key=len)
            if (shape, dtype) != (varying.shape, array.dtype):
                wider = replace(array, dtype=dtype, varying=replace(varying, shape=shape))
                copies = 1 if shape == varying.shape else shape[0] or 1
                shards[index] = replace(shards[index], contents=_widened(shards[index].contents, array, wider, copies))
    return shards


def _audio_in(shard: Shard) -> dict[str, tuple[Array, Varying]]:
    arrays = shard.contents.arrays
    return {each.name: (each, each.varying) for each in arrays if each.varying and each.varying.sample_rate}


def _widened(contents: Contents, own: Array, wider: Array, copies: int) -> Contents:
    def read(outputs: Mapping[str, OutputBuffer]) -> None:
        contents.read(
            {key: _Widening(each, own, wider, copies) if key == own.name else each for key, each in outputs.items()}
        )

    if copies > 1:
        contents.warnings.append(f"{own.name!r} has {copies} channels in other shards, so mono is repeated in each.")
    return replace(contents, arrays=[wider if each is own else each for each in contents.arrays], read=read)


class _Widening(OutputBuffer):
    """Takes a shard's audio as it is decoded, and stores it in the wider type, with `copies` of each recording."""

    order = (0,)

    def __init__(self, output: OutputBuffer, own: Array, wider: Array, copies: int) -> None:
        assert own.varying
        self._output, self._dtype, self._copies = output, own.dtype.carrier, copies
        self._is_scaled = own.dtype != wider.dtype
        self._offsets = offsets_of(own.varying.sizes())  # only mono is copied, and its lengths count its values

    def wants(self, region: Region) -> bool:
        if self._copies == 1:
            return self._output.wants(region)
        offsets = self._offsets  # each recording's copies lie together
        first, end = (
            offsets[offsets.searchsorted(region[0].start, "right") - 1],
            offsets[offsets.searchsorted(region[0].stop)],
        )
        return self._output.wants((slice(int(first) * self._copies, int(end) * self._copies),))

    @contextmanager
    def block(self, region: Region) -> Iterator[NDArray[Any]]:
        values = np.empty(shape_of(region), self._dtype)
        yield values
        values, start = values / np.float32(32768) if self._is_scaled else values, region[0].start
        if self._copies == 1:
            put_values(self._output, start, values)
            return
        while len(values):
            row = int(self._offsets.searchsorted(start, "right")) - 1
            first, end = self._offsets[row : row + 2].tolist()
            for copy in range(self._copies):
                place = first * self._copies + copy * (end - first) + start - first
                put_values(self._output, place, values[: end - start])
            values, start = values[end - start :], end
