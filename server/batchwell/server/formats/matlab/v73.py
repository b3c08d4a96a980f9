"""MATLAB v7.3 files, which are HDF5 with the axes reversed and each array's class in an attribute."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.dtypes import DType
from batchwell.server.formats.hdf5 import files
from batchwell.server.formats.hdf5.files import attribute
from batchwell.server.formats.hdf5.values import raw_array
from batchwell.server.formats.interface import Contents, Unservable
from batchwell.server.formats.matlab import variables as matlab
from batchwell.server.formats.matlab.cells import EMPTY_CELL, Cell, varying_array
from batchwell.server.formats.raw import RawArray, contents_of
from batchwell.server.sources.options import ReadOptions


def describe(path: Path, options: ReadOptions) -> Contents:
    in_matlab_order = options.axes == "matlab"
    listing = files.list_arrays(path, partial(_raw, path, in_matlab_order), _enter)
    return contents_of(
        [raw.transposed() if in_matlab_order else raw for raw in listing.raws],
        listing.left_out,
        files=tuple(listing.files),
        links=listing.links,
        warnings=listing.warnings,
        samples_at_either_end=True,
        axes_reversed=in_matlab_order,
    )


def _enter(name: str, group: h5py.Group) -> bool:
    if name in ("#refs#", "#subsystem#"):
        return False
    if "MATLAB_sparse" in group.attrs:
        raise Unservable(matlab.SPARSE)
    if (matlab_class := attribute(group, "MATLAB_class") or "struct") != "struct":
        raise Unservable(matlab.why_not_data(matlab_class))
    first = next(iter(group.values()), None)
    if isinstance(first, h5py.Dataset) and h5py.check_ref_dtype(first.dtype) and not first.attrs.get("MATLAB_class"):
        raise Unservable(matlab.STRUCT_ARRAY)
    return True


def _raw(path: Path, in_matlab_order: bool, name: str, dataset: h5py.Dataset) -> RawArray:
    """The variable, with its axes as h5py shows them."""
    matlab_class = attribute(dataset, "MATLAB_class")
    if attribute(dataset, "MATLAB_empty"):
        raise Unservable(matlab.EMPTY)
    if matlab_class is None:
        return raw_array(path, name, dataset)
    if matlab_class == "char" and dataset.ndim == 2:
        return matlab.text(name, (1, dataset.shape[1]), partial(_read_rows, path, name))
    if matlab_class == "cell":
        if attribute(dataset.file[dataset[(0,) * dataset.ndim]], "MATLAB_class") != "char":
            return varying_array(name, dataset.shape, partial(_cells, path, name), reverse=not in_matlab_order)
        return matlab.text(name, dataset.shape, partial(_read_cells, path, name))

    is_complex = dataset.dtype.names == ("real", "imag")
    dtype = matlab.type_of(matlab_class, is_complex=is_complex or dataset.dtype.kind == "c")
    if dtype is None:
        raise Unservable(matlab.why_not_data(matlab_class))
    decode = partial(_join_parts, dtype) if is_complex else None
    return replace(raw_array(path, name, dataset), logical_dtype=dtype, decode=decode)


def _join_parts(dtype: DType, parts: NDArray[Any]) -> NDArray[Any]:
    values = np.empty(parts.shape, dtype.carrier)
    values.real, values.imag = parts["real"], parts["imag"]
    return values


def _read_rows(path: Path, name: str) -> list[str]:
    with files.open_file(path) as file:
        return matlab.rows_of(file[name][()].T)


def _read_cells(path: Path, name: str) -> list[str]:
    with files.open_file(path) as file:
        return [_cell_text(file[reference]) for reference in file[name][()].flat]


def _cells(path: Path, name: str) -> Iterator[Cell]:
    with files.open_file(path) as file:
        for reference in file[name][()].flat:
            yield _cell(file[reference])


def _cell(node: Any) -> Cell:
    if attribute(node, "MATLAB_empty"):
        return EMPTY_CELL
    if not isinstance(node, h5py.Dataset):
        raise Unservable(matlab.CELLS)
    matlab_class, is_complex = attribute(node, "MATLAB_class"), node.dtype.names == ("real", "imag")
    dtype = matlab.type_of(matlab_class, is_complex=is_complex or node.dtype.kind == "c")
    if dtype is None and matlab_class != "cell":
        raise Unservable(matlab.CELLS)

    def load() -> NDArray[Any]:
        values = node[()]
        if dtype is None:
            values = np.array([_cell_text(node.file[each]) for each in values.flat], object).reshape(values.shape)
        else:
            values = _join_parts(dtype, values) if is_complex else values.astype(dtype.carrier, copy=False)
        return np.asarray(values.T)

    return Cell(node.shape[::-1], dtype, load)


def _cell_text(cell: Any) -> str:
    if attribute(cell, "MATLAB_empty"):
        return ""
    if attribute(cell, "MATLAB_class") != "char" or cell.shape[1:] != (1,):
        raise Unservable(matlab.CELLS)
    return matlab.rows_of(cell[()].T)[0]
