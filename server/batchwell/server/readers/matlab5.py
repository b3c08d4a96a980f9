"""MATLAB v5, v6 and v7 files. SciPy reads a variable whole, so they are loaded one at a time."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.protocol.dtypes import DType
from batchwell.protocol.errors import InputError
from batchwell.server.readers import matlab
from batchwell.server.readers.interface import Contents, Target, Unservable
from batchwell.server.readers.matlab5_headers import Variable, list_variables
from batchwell.server.readers.memory import sliced
from batchwell.server.readers.options import ReadOptions
from batchwell.server.readers.raw import Raw, contents_of

_REASONS = {"cell": matlab.CELLS, "struct": matlab.STRUCT_ARRAY, "sparse": matlab.SPARSE}


def describe(path: Path, options: ReadOptions) -> Contents:
    with path.open("rb") as file:
        variables = {"/".join(each.path): each for each in list_variables(file, path.stat().st_size)}
    values = _Values(path)
    raws, left_out = [], {}
    for name, variable in variables.items():
        if 0 in variable.shape:
            left_out[name] = matlab.EMPTY
        elif dtype := matlab.type_of(variable.matlab_class, is_complex=variable.is_complex):
            raws.append(values.numbers(name, variable, dtype))
        elif variable.matlab_class == "cellstr" or (variable.matlab_class == "char" and not variable.shape[2:]):
            raws.append(values.text(name, variable))
        else:
            left_out[name] = _REASONS.get(variable.matlab_class) or matlab.why_not_data(variable.matlab_class)
    contents = contents_of(raws, left_out, samples_at_either_end=True)

    def read(targets: Mapping[str, Target]) -> None:
        by_variable: dict[str, dict[str, Target]] = defaultdict(dict)
        for name, target in targets.items():
            by_variable[variables[name].path[0]][name] = target
        for variable, own_targets in by_variable.items():
            values.held[variable] = values.load(variable)  # once for all the fields of a struct
            try:
                contents.read(own_targets)
            finally:
                values.held.pop(variable, None)

    return replace(contents, read=read)


class _Values:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.held: dict[str, Any] = {}

    def load(self, variable: str) -> Any:
        import scipy.io

        # Without `mat_dtype`, which drops imaginary parts: values take their class as they are stored.
        with self._path.open("rb") as file:
            return scipy.io.loadmat(file, variable_names=[variable])[variable]

    def numbers(self, name: str, variable: Variable, dtype: DType) -> Raw:
        def read(target: Target) -> None:
            values = self._find(variable)
            if values.shape != variable.shape:
                raise ValueError(f"{name!r} does not have the shape that its header gives")
            if values.dtype.name == "complex64" != dtype.name and not _are_small_integers(values):
                raise InputError(f"{self._path}: SciPy would round the complex {name!r}. Save it with -v7.3.")
            sliced(name, values.shape, values.dtype, values.__getitem__).read(target)

        return Raw(name, variable.shape, dtype.carrier, read)

    def text(self, name: str, variable: Variable) -> Raw:
        if variable.matlab_class == "char":
            shape = (variable.shape[0], 1)
            return matlab.text(name, shape, lambda: [row.rstrip(" \0") for row in self._find(variable).tolist()])
        return matlab.text(name, variable.shape, lambda: list(map(_cell_text, self._find(variable).flat)))

    def _find(self, variable: Variable) -> Any:
        name, *fields = variable.path
        value = self.held[name] if name in self.held else self.load(name)
        for field in fields:
            value = value[field].flat[0]
        return value


def _cell_text(cell: Any) -> str:
    if not isinstance(cell, np.ndarray) or (cell.size and (cell.dtype.kind != "U" or cell.size > 1)):
        raise Unservable(matlab.CELLS)
    return str(cell.flat[0]).rstrip(" \0") if cell.size else ""


def _are_small_integers(values: Any) -> bool:
    """SciPy gives complex64 for complex doubles that MATLAB packed as int32, which only these survive."""
    return all(((part == np.rint(part)) & (abs(part) < 1 << 23)).all() for part in (values.real, values.imag))
