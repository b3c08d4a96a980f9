"""A segment in host memory or in a file."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence

import numpy as np

from batchwell.protocol.description import Placement
from batchwell.protocol.errors import ProtocolError
from batchwell.protocol.schema import Schema
from batchwell.protocol.segments import Bytes, Rows

# Python's mmap keeps a descriptor open, through which every forked child would pin the segment.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Mapping:
    def __init__(self, descriptor: int, size: int, writable: bool) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        sharing = mmap.MAP_SHARED if writable else mmap.MAP_PRIVATE
        address = _libc.mmap(None, size, protection, sharing, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), f"mmap: {os.strerror(ctypes.get_errno())}")
        _libc.madvise(address, size, mmap.MADV_DONTFORK)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }
        # Not at exit, when other threads may still be reading.
        weakref.finalize(self, _unmap, address, size, os.getpid()).atexit = False


def _unmap(address: int, size: int, owner: int) -> None:
    if os.getpid() == owner:  # in a forked child, these addresses may hold something else by now
        _libc.munmap(address, size)


def map_bytes(descriptor: int, size: int, *, writable: bool = False) -> Bytes:
    """Map a file's first `size` bytes for as long as the array, or a view of it, lives."""
    held = os.fstat(descriptor).st_size
    if held < size:  # reading past the end would be a SIGBUS
        raise ProtocolError(f"The segment should hold {size:,} bytes, but holds {held:,}.")
    return np.asarray(_Mapping(descriptor, size, writable))


class HostSegment:
    def __init__(self, descriptor: int, schema: Schema, placement: Placement) -> None:
        memory = map_bytes(descriptor, placement.size)
        self._columns = {
            field.name: memory[schema.spans[field.name]].reshape(schema.rows, field.row_bytes)
            for field in schema.fields
        }

    def take(self, name: str, rows: Rows, out: Bytes, skip: int = 0) -> None:
        column = self._columns[name]
        if out.shape[1] == column.shape[1]:
            column.take(rows, axis=0, out=out, mode="clip")  # the default mode copies twice
        else:
            out[:] = column[rows, skip : skip + out.shape[1]]

    def read_ahead(self, names: Sequence[str], rows: Rows) -> None:
        pass
