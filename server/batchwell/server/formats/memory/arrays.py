"""Arrays that are in memory already, on any device: NumPy, torch, CuPy, and anything with DLPack."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchwell.protocol.dtypes import DTYPES
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.interface import Unservable
from batchwell.server.formats.memory import tensors
from batchwell.server.formats.memory.kinds import (
    check_convertible,
    has_axes,
    is_record,
    is_tensor,
    is_zarr_array,
    shape_attribute,
)
from batchwell.server.formats.memory.samples import varying_array
from batchwell.server.formats.raw import SPARSE, TEXT, RawArray
from batchwell.server.formats.tiles import Region, tiles
from batchwell.server.parallel import in_parallel


def raw_array(name: str, value: Any) -> RawArray:
    """Raises `Unservable` for a value that is not one array."""
    if is_zarr_array(value):
        from batchwell.server.formats.zarr import reader

        return reader.raw_array(name, value)
    if is_tensor(value):
        return _from_tensor(name, value)
    if isinstance(value, list | tuple) and value and (has_axes(value[0]) or all(map(is_tensor, value))):
        return _from_samples(name, value)
    if isinstance(value, list | tuple) and value and is_record(value[0]):
        raise Unservable(
            "it is a list of samples, each with several fields. Stack each field into one array, as "
            "torch.utils.data.default_collate(samples) does."
        )
    if hasattr(value, "toarray"):
        raise Unservable(SPARSE)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        return _from_cupy(name, value)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        try:
            value = np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError):  # bfloat16, or on a GPU
            return _from_tensor(name, _tensor_by_dlpack(value))
    return _from_numpy(name, value)


def _sliced(name: str, shape: Any, dtype: np.dtype[Any], fetch: Callable[[Region], Any]) -> RawArray:
    """An array that is copied a tile at a time, so that none from a GPU is ever whole in host memory."""

    def read(output: OutputBuffer) -> None:
        regions = output.wanted(tiles(shape, max(dtype.itemsize, 1), output.order))
        in_parallel(lambda region: output.put(region, fetch(region)), regions)

    if dtype.name == "bfloat16":  # from ml_dtypes, as JAX uses
        bits = _sliced(name, shape, np.dtype(np.uint16), lambda region: fetch(region).view(np.uint16))
        return replace(bits, logical_dtype=DTYPES["bfloat16"])
    return RawArray(name, tuple(shape), dtype, read)


def _from_numpy(name: str, value: Any) -> RawArray:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        if value.dtype.kind != "f":
            raise Unservable("some of its values are masked. Say what they are with .filled(value).")
        return _sliced(name, value.shape, value.dtype, lambda region: value[region].filled(np.nan))
    check_convertible(value)
    not_an_array = f"it is a {type(value).__name__} that NumPy cannot make an array of."
    try:
        values = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        if isinstance(value, list | tuple):
            return varying_array(name, value)
        raise Unservable(not_an_array) from None
    if values.dtype != object:
        return _sliced(name, values.shape, values.dtype, values.__getitem__)
    if not values.ndim:
        raise Unservable(not_an_array)
    if values.ndim == 1 and values.size and all(map(has_axes, values)):  # as a table's column of vectors is
        return _from_samples(name, list(values))
    if values.ndim == 1 and values.size and all(isinstance(each, list | tuple) for each in values):
        return _from_numpy(name, list(values))
    text = bytes if values.size and isinstance(values.flat[0], bytes) else str
    for each in values.flat:
        if not isinstance(each, text):
            raise Unservable(f"it holds Python objects, such as {each!r:.40}. Make it all numbers or all strings.")
    return _sliced(name, values.shape, TEXT, values.__getitem__)


def _from_samples(name: str, samples: Sequence[Any]) -> RawArray:
    if len({(shape_attribute(each), getattr(each, "dtype", None)) for each in samples}) > 1:
        check_convertible(samples)
        return varying_array(name, samples)
    if is_tensor(samples[0]):
        return _from_tensor(name, sys.modules["torch"].stack(list(samples)))
    return _from_numpy(name, samples)


def _from_cupy(name: str, array: Any) -> RawArray:
    array.device.synchronize()  # the copies run on other threads, whose streams do not wait for the user's

    def fetch(region: Region) -> Any:
        with array.device:
            return array[region].get()

    return _sliced(name, array.shape, array.dtype, fetch)


def _tensor_by_dlpack(value: Any) -> Any:
    from torch.utils.dlpack import from_dlpack

    try:
        return from_dlpack(value)
    except (AssertionError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unservable(f"neither NumPy nor torch can take it through DLPack ({error}).") from None


def _from_tensor(name: str, tensor: Any) -> RawArray:
    if tensor.is_nested:
        return varying_array(name, tensor.unbind())
    dtype = tensors.checked_dtype(tensor)
    tensors.wait_for([tensor])
    sliced = _sliced(name, tensor.shape, dtype.carrier, lambda region: tensors.to_numpy(tensor.detach()[region]))
    return replace(sliced, logical_dtype=dtype)
