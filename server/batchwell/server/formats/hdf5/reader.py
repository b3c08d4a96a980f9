"""HDF5 files, netCDF-4 and AnnData among them."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from batchwell.protocol.dtypes import DTYPES
from batchwell.protocol.errors import InputError
from batchwell.server.formats.conventions import anndata, netcdf
from batchwell.server.formats.conventions.attributes import Attributes
from batchwell.server.formats.hdf5 import files
from batchwell.server.formats.hdf5.values import raw_array
from batchwell.server.formats.interface import Contents, Unservable
from batchwell.server.formats.raw import SPARSE, RawArray, contents_of
from batchwell.server.sources.options import ReadOptions


def describe(path: Path, options: ReadOptions) -> Contents:
    warnings: list[str] = []
    encodings: dict[str, str] = {}

    def raw_of(name: str, dataset: h5py.Dataset) -> RawArray:
        raw = raw_array(path, name, dataset)
        if isinstance(dataset.id.get_type(), h5py.h5t.TypeBitfieldID) and _is_pytables_bool(dataset):
            return replace(raw, logical_dtype=DTYPES["bool"])
        has_default_fill = raw.dtype.kind == "f" and np.ravel(dataset.fillvalue).tolist() == [netcdf.DEFAULT_FILL]
        fills = [dataset.fillvalue] if has_default_fill else []
        return netcdf.interpreted(raw, Attributes(dataset.attrs, options.ignore_attribute), warnings, fills)

    def enter(name: str, group: h5py.Group) -> bool:
        encodings[name] = Attributes(group.attrs, options.ignore_attribute).text(anndata.ENCODING)
        if {"data", "indices", "indptr"} <= group.keys():
            raise Unservable(SPARSE)
        if "pandas_type" in group.attrs:
            raise Unservable("it is a pandas table, in pandas' own layout. Save it with to_parquet().")
        return True

    listing = files.list_arrays(path, raw_of, enter)
    if not listing.raws and not listing.left_out:
        raise InputError(f"{path}: this HDF5 file holds no arrays.")
    warnings += listing.warnings
    raws = anndata.interpreted(listing.raws, encodings, warnings)
    return contents_of(raws, listing.left_out, files=tuple(listing.files), links=listing.links, warnings=warnings)


def _is_pytables_bool(dataset: h5py.Dataset) -> bool:
    return bool(dataset.dtype.itemsize == 1 and "CLASS" in dataset.attrs)
