"""MATLAB v4 files. They are small, and SciPy tells what they hold only by loading them."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from batchwell.server.readers.interface import Contents
from batchwell.server.readers.matlab import variables as matlab
from batchwell.server.readers.memory import sliced
from batchwell.server.readers.options import ReadOptions
from batchwell.server.readers.raw import Raw, contents_of


def describe(path: Path, options: ReadOptions) -> Contents:
    raws, left_out = [], {}
    with path.open("rb") as file:
        variables = scipy.io.loadmat(file)
    for name, values in variables.items():
        if isinstance(values, np.ndarray):
            raws.append(_raw(name, values))
        else:
            left_out[name] = matlab.SPARSE
    return contents_of(raws, left_out, samples_at_either_end=True)


def _raw(name: str, values: Any) -> Raw:
    if values.dtype.kind == "U":
        return matlab.text(name, (len(values), 1), lambda: [row.rstrip(" \0") for row in values.tolist()])
    # Every number is a double to MATLAB, however it was packed.
    dtype = np.dtype(np.complex128 if values.dtype.kind == "c" else np.float64)
    return sliced(name, values.shape, dtype, values.__getitem__)
