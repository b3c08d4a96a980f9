"""For formats that hold NumPy-like arrays: records, text and enumerations become plain arrays here."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.dtypes import DTYPES, DType
from batchwell.server.formats.buffers import BlockFunction, OutputBuffer, ScanBuffer, TransposedBuffer
from batchwell.server.formats.interface import (
    LONE_ARRAY,
    MOST_CLASS_BYTES,
    MOST_CLASSES,
    Array,
    Contents,
    Varying,
    text_array,
    text_key,
)
from batchwell.server.formats.object_rows import ObjectRows, flatten_arrays, flatten_text
from batchwell.server.formats.tiles import Region, whole
from batchwell.server.formats.times import unit_of
from batchwell.server.parallel import in_parallel

Decode = Callable[[NDArray[Any]], NDArray[Any]]

TEXT = np.dtype(object, metadata={"vlen": str})  # marked as h5py marks it
SPARSE = "it is a sparse matrix. Save it as a dense array."
_MOST_SCANNED_BYTES = 16 << 30


@dataclass(frozen=True)
class RawArray:
    """An array as it is stored."""

    name: str  # "" if the file gives it none
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[OutputBuffer], None]  # its buffer has blocks of `dtype`, in either byte order
    logical_dtype: DType | None = None  # where `dtype` does not say: bfloat16, or what `decode` returns
    decode: Decode | None = None
    details: Mapping[str, Any] = field(default_factory=dict)  # further fields of its `Array`, if it holds numbers
    varying: Varying | None = None  # then `shape` is (rows,), and the buffer of `read` has one axis over all values

    @property
    def can_be_scanned(self) -> bool:
        """Whether planning may read it. A header can claim any size, and only loading checks that claim."""
        return math.prod(self.shape) * self.dtype.itemsize <= _MOST_SCANNED_BYTES

    def any(self, test: Callable[[NDArray[Any]], Any]) -> bool:
        """Whether `test` is true of some block of the stored values. It reads no further than it must."""

        def visit(_: Region, block: NDArray[Any]) -> None:
            if test(block):
                raise _StopScan

        try:
            self.scan(visit)
        except _StopScan:
            return True
        return False

    def scan(self, visit: BlockFunction) -> None:
        self.read(ScanBuffer(visit, self.dtype, range(len(self.shape))))

    def transposed(self) -> "RawArray":
        """The same array with its axes reversed, which is how Fortran order looks from C."""
        return replace(self, shape=self.shape[::-1], read=lambda output: self.read(TransposedBuffer(output)))


@dataclass(frozen=True)
class _Leaf:
    """A raw array, or one member of its records."""

    array: Array
    decode: Decode | None  # from a block of the raw array; None if that needs no change
    objects: ObjectRows | None = None  # stores the blocks in place of `decode`, if the array is varying
    text: "_Leaf | None" = None  # for the array's `text`


def contents_of(raws: Iterable[RawArray], left_out: Mapping[str, str] = {}, **details: Any) -> Contents:
    """`details` are further fields of `Contents`."""
    reasons = dict(left_out)
    at_either_end = details.get("samples_at_either_end", False)
    leaves = [
        (raw, [_varying(leaf, raw) for leaf in _leaves(raw, (), raw.dtype, reasons, at_either_end)]) for raw in raws
    ]
    arrays = [leaf.array for _, own in leaves for leaf in own]
    if len({array.name for array in arrays}) < len(arrays):
        names = [array.name for array in arrays]
        raise ValueError(f"two arrays are called {max(names, key=names.count)!r}")

    def read(outputs: Mapping[str, OutputBuffer]) -> None:
        wanted = [
            (raw, [each for leaf in own for each in (leaf, leaf.text) if each and each.array.name in outputs])
            for raw, own in leaves
        ]
        in_parallel(lambda pair: _read(*pair, outputs), [pair for pair in wanted if pair[1]])

    return Contents(arrays, read, reasons, **details)


def _varying(leaf: _Leaf, raw: RawArray) -> _Leaf:
    return replace(leaf, array=replace(leaf.array, varying=raw.varying, text=None)) if raw.varying else leaf


def _read(raw: RawArray, leaves: list[_Leaf], outputs: Mapping[str, OutputBuffer]) -> None:
    """Read the array once, however many of its members are wanted."""
    first = outputs[leaves[0].array.name]
    if leaves[0].decode is None and leaves[0].objects is None:
        raw.read(first)
        return

    def store_members(region: Region, values: NDArray[Any]) -> None:
        for leaf in leaves:
            if leaf.objects:
                leaf.objects.store(region, values, outputs[leaf.array.name])
                continue
            assert leaf.decode
            inner = whole(leaf.array.shape[len(region) :])
            outputs[leaf.array.name].put(region + inner, leaf.decode(values))

    def wants(region: Region) -> bool:
        pairs = ((leaf.objects, outputs[leaf.array.name]) for leaf in leaves)
        return any(objects.wants(region, output) if objects else output.wants(region) for objects, output in pairs)

    order = range(len(raw.shape)) if leaves[0].objects else first.order
    raw.read(ScanBuffer(store_members, raw.dtype, (axis for axis in order if axis < len(raw.shape)), wants))


def _leaves(
    raw: RawArray, path: tuple[str, ...], dtype: np.dtype[Any], left_out: dict[str, str], at_either_end: bool
) -> Iterator[_Leaf]:
    name = "/".join(filter(None, (raw.name, *path))) or LONE_ARRAY
    if raw.logical_dtype:
        yield _Leaf(Array(name, raw.shape, raw.logical_dtype, **raw.details), raw.decode)
        return
    dtype = dtype.base
    if dtype.names:
        for member in dtype.names:
            yield from _leaves(raw, (*path, member), dtype[member], left_out, at_either_end)
        return

    def pick(values: NDArray[Any]) -> NDArray[Any]:
        for member in path:
            values = values[member]
        return values

    shape = raw.shape + pick(np.empty(0, raw.dtype)).shape[1:]
    marks: Mapping[str, Any] = dtype.metadata or {}  # h5py's
    rows = math.prod(shape)
    is_vector = rows == max(shape if at_either_end else shape[:1], default=1)
    if "enum" in marks:
        yield _enumeration(name, shape, marks["enum"], dtype, pick)
    elif dtype.kind in "SUT" or marks.get("vlen") in (str, bytes):
        classes = _classes(name, shape, raw, pick)
        if is_vector:
            strings = ObjectRows(rows, raw.scan, lambda values, row: flatten_text(pick(values), row))
            text = text_array(text_key(name), rows, strings.sizes)
            classes = replace(classes, array=replace(classes.array, text=text), text=_Leaf(text, None, strings))
        yield classes
    elif dtype.name in DTYPES:
        yield _Leaf(Array(name, shape, DTYPES[dtype.name], **raw.details), pick if path else None)
    elif dtype.kind in "mM":
        times = Array(name, shape, DTYPES["int64"], marks_missing=True, unit=unit_of(dtype))
        yield _Leaf(times, lambda values: pick(values).astype(np.int64))
    elif "vlen" in marks and not marks["vlen"].isnative:
        left_out[name] = "its lists are big-endian, which h5py reads wrongly. Save them as little-endian."
    elif "vlen" in marks and marks["vlen"].name in DTYPES and shape and is_vector and raw.can_be_scanned:
        lists = ObjectRows(rows, raw.scan, lambda values, _: flatten_arrays(pick(values)))
        yield _Leaf(
            Array(name, (rows,), DTYPES[marks["vlen"].name], varying=Varying((None,), lists.sizes)), None, lists
        )
    elif "vlen" in marks:
        left_out[name] = "it holds lists of varying length, but not one list of numbers for each sample."
    else:
        kind = "references" if "ref" in marks else f"{dtype.name} values"
        left_out[name] = f"it holds {kind}, which no tensor can. Save it as an ordinary numeric type."


def _enumeration(
    name: str, shape: tuple[int, ...], members: dict[Any, int], dtype: np.dtype[Any], pick: Decode
) -> _Leaf:
    names = sorted(members, key=members.__getitem__)
    known = np.array([members[each] for each in names], dtype.name)

    def decode(raw_values: NDArray[Any]) -> NDArray[Any]:
        values = pick(raw_values)
        codes: NDArray[Any] = np.searchsorted(known, values).clip(max=len(known) - 1)
        if (unknown := known[codes] != values).any():
            raise ValueError(f"{name!r} holds {values[unknown][0]}, which its enumeration does not name")
        return codes

    return _Leaf(Array(name, shape, DTYPES["int64"], lambda: list(map(as_text, names))), decode)


def _classes(name: str, shape: tuple[int, ...], raw: RawArray, pick: Decode) -> _Leaf:
    @cache
    def codes() -> dict[Any, int]:
        """The code of each stored value, in the order of the codes."""
        found: set[Any] = set()
        lock = threading.Lock()

        def collect(values: NDArray[Any]) -> bool:
            """Returns whether there are too many to be classes."""
            with lock:
                found.update(pick(values).ravel().tolist())
                return len(found) > MOST_CLASSES or sum(map(len, found)) > MOST_CLASS_BYTES

        raw.any(collect)
        return {value: code for code, value in enumerate(sorted(found, key=as_text))}

    def decode(raw_values: NDArray[Any]) -> NDArray[Any]:
        values = pick(raw_values)
        coded = map(codes().__getitem__, values.ravel().tolist())
        return np.fromiter(coded, np.int64, values.size).reshape(values.shape)

    return _Leaf(Array(name, shape, DTYPES["int64"], lambda: list(map(as_text, codes()))), decode)


class _StopScan(Exception):
    pass


def as_text(value: str | bytes) -> str:
    """Bytes that are not UTF-8 are shown as escapes, so that distinct values stay distinct."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.encode(errors="backslashreplace").decode()
