"""Mapping a file through libc, and advising the kernel about its pages.

Python's mmap keeps a descriptor open, through which every forked child would pin the segment.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np

from batchwell.protocol.errors import ProtocolError
from batchwell.protocol.segments import Bytes

HUGE_PAGE = 2 << 20

_PROT_NONE = 0
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_bytes(descriptor: int, size: int, *, writable: bool = False) -> Bytes:
    """Map a file's first `size` bytes for as long as the array, or a view of it, lives."""
    held = os.fstat(descriptor).st_size
    if held < size:  # reading past the end would be a SIGBUS
        raise ProtocolError(f"The segment should hold {size:,} bytes, but holds {held:,}.")
    return np.asarray(_Mapping(descriptor, size, writable))


def advise(address: int, size: int, advice: int) -> bool:
    """Call madvise, without the GIL, and tell whether the kernel complied."""
    return bool(_libc.madvise(address, size, advice) == 0)


class _Mapping:
    def __init__(self, descriptor: int, size: int, writable: bool) -> None:
        # A huge page is mapped as one only at an aligned address, so reserve enough to choose one.
        reserved = size + HUGE_PAGE
        start = _mmap(None, reserved, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        # Not at exit, when other threads may still be reading.
        weakref.finalize(self, _unmap, start, reserved, os.getpid()).atexit = False
        address = start + -start % HUGE_PAGE
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        sharing = mmap.MAP_SHARED if writable else mmap.MAP_PRIVATE
        _mmap(address, size, protection, sharing | _MAP_FIXED, descriptor)
        advise(start, reserved, mmap.MADV_DONTFORK)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }


def _mmap(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), f"mmap: {os.strerror(ctypes.get_errno())}")
    return mapped


def _unmap(address: int, size: int, owner: int) -> None:
    if os.getpid() == owner:  # in a forked child, these addresses may hold something else by now
        _libc.munmap(address, size)
