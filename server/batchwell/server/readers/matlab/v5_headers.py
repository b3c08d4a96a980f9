"""Listing the variables of a MATLAB v5 file from their headers. SciPy reads the values.

`scipy.io.whosmat` does not say whether an array is complex, nor what a struct holds, so without this a
file could only be described by loading it.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

_NUMERIC = ("double", "single", *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")))
_CLASSES = dict(
    enumerate(("cell", "struct", "object", "char", "sparse", *_NUMERIC, "function_handle", "opaque"), start=1)
)
_ITEM_BYTES = {1: 1, 2: 1, 3: 2, 4: 2, 5: 4, 6: 4, 7: 4, 9: 8, 12: 8, 13: 8, 16: 1, 17: 2, 18: 4}
_MATRIX, _COMPRESSED = 14, 15
_COMPLEX_FLAG, _LOGICAL_FLAG = 0x800, 0x200
_STEP_BYTES = 1 << 20
_MOST_LEVELS = 64


@dataclass(frozen=True)
class Variable:
    path: tuple[str, ...]  # its name, then the fields that lead to it
    matlab_class: str  # or "sparse", or "cellstr" for a cell array that starts with text
    shape: tuple[int, ...] = (0, 0)
    is_complex: bool = False


def list_variables(file: BinaryIO, size: int) -> Iterator[Variable]:
    """Every variable, with the fields of single structs in place of those structs."""
    byte_order = "<" if file.read(128)[126:] == b"IM" else ">"
    while (start := file.tell()) < size:
        stream = _Stream(file, byte_order)
        kind, length = stream.tag()
        if start + 8 + length > size:
            raise EOFError(f"a variable needs {length:,} bytes and only {size - start - 8:,} are left")
        if kind == _COMPRESSED:
            stream = _Inflated(file, byte_order)
        else:
            file.seek(start)
        # A variable with no name holds MATLAB's own records of the objects.
        yield from (variable for variable in _matrix(stream, ()) if variable.path[0])
        file.seek(start + 8 + length)


class _Stream:
    def __init__(self, file: BinaryIO, byte_order: str) -> None:
        self.file = file
        self.byte_order = byte_order
        self.position = 0

    def read(self, count: int) -> bytes:
        if count > _STEP_BYTES or len(data := self._next(count)) < count:
            raise EOFError("a variable's header is cut short")
        self.position += count
        return data

    def skip_to(self, position: int) -> None:
        self.file.seek(max(position - self.position, 0), 1)
        self.position = max(position, self.position)

    def integers(self, data: bytes) -> tuple[int, ...]:
        return struct.unpack(f"{self.byte_order}{len(data) // 4}I", data)

    def tag(self) -> tuple[int, int]:
        """The type and length of the next element. A short one has both in one word."""
        (word,) = self.integers(self.read(4))
        return (word & 0xFFFF, word >> 16) if word >> 16 else (word, self.integers(self.read(4))[0])

    def element(self) -> bytes:
        data = self.read(self.tag()[1])
        self.read(-self.position % 8)
        return data

    def _next(self, count: int) -> bytes:
        return self.file.read(count)


class _Inflated(_Stream):
    def __init__(self, file: BinaryIO, byte_order: str) -> None:
        super().__init__(file, byte_order)
        self._inflater = zlib.decompressobj()

    def skip_to(self, position: int) -> None:
        while self.position < position:
            self.read(min(position - self.position, _STEP_BYTES))

    def _next(self, count: int) -> bytes:
        data = b""
        while len(data) < count and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self.file.read(1 << 16)
            data += self._inflater.decompress(packed, count - len(data))
            if not packed:
                break
        return data


def _matrix(stream: _Stream, path: tuple[str, ...]) -> Iterator[Variable]:
    """`path` is empty for a variable, which holds its own name."""
    kind, length = stream.tag()
    end = stream.position + length
    if kind != _MATRIX or len(path) > _MOST_LEVELS:
        raise ValueError("a variable's header is not one that MATLAB writes")
    if not length:
        yield Variable(path or ("",), "double")
        return
    flags = stream.integers(stream.element())[0]
    matlab_class = _CLASSES.get(flags & 0xFF, "unknown")
    shape = (1, 1) if matlab_class == "opaque" else stream.integers(stream.element())
    name = stream.element().decode("latin-1")
    is_field, path = bool(path), path or (name,)

    if matlab_class == "struct" and math.prod(shape) == 1:
        (width,) = stream.integers(stream.element())
        names = stream.element()
        for at in range(0, len(names), width or 1):
            field = names[at : at + width].split(b"\0")[0].decode()
            yield from _matrix(stream, (*path, field))
    else:
        matlab_class = _refined(stream, matlab_class, flags, shape, end)
        yield Variable(path, matlab_class, shape, bool(flags & _COMPLEX_FLAG))
    if is_field:
        stream.skip_to(end)


def _refined(stream: _Stream, matlab_class: str, flags: int, shape: tuple[int, ...], end: int) -> str:
    """The class as MATLAB names it, from what follows the name."""
    if matlab_class == "opaque":
        stream.element()  # its kind of object system
    if matlab_class in ("opaque", "object"):
        return stream.element().decode("latin-1")
    if matlab_class == "cell" and 0 not in shape:
        is_text = stream.tag()[1] and _CLASSES.get(stream.integers(stream.element())[0] & 0xFF) == "char"
        return "cellstr" if is_text else "cell"
    if matlab_class in _NUMERIC and 0 not in shape:
        # SciPy trusts this tag, and crashes on a type that it does not know.
        kind, length = stream.tag()
        if length != math.prod(shape) * _ITEM_BYTES.get(kind, -1) or stream.position + length > end:
            raise ValueError(f"the values of a {matlab_class} array do not match its shape, {shape}")
        return "logical" if flags & _LOGICAL_FLAG else matlab_class
    return matlab_class
