"""MATLAB v5, v6 and v7 files. SciPy reads a variable whole, so they are loaded one at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.protocol.dtypes import DType
from batchwell.protocol.errors import InputError
from batchwell.server.readers.interface import Contents, Target, Unservable
from batchwell.server.readers.matlab import variables as matlab
from batchwell.server.readers.matlab.v5_headers import Variable, list_variables
from batchwell.server.readers.memory import sliced
from batchwell.server.readers.options import ReadOptions
from batchwell.server.readers.raw import Raw, contents_of
from batchwell.server.readers.sharing import Shared

_REASONS = {"cell": matlab.CELLS, "struct": matlab.STRUCT_ARRAY, "sparse": matlab.SPARSE}


def describe(path: Path, options: ReadOptions) -> Contents:
    variables: dict[str, Variable] = {}
    with path.open("rb") as file:
        for variable in list_variables(file, path.stat().st_size):
            variables.setdefault("/".join(variable.path), variable)  # of two with one name, SciPy gives the first
    values = _Values(path, (variable.path[0] for variable in variables.values()))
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
        for top, own_targets in by_variable.items():
            with values.variables[top].use():  # loaded once for all the fields of a struct
                contents.read(own_targets)

    return replace(contents, read=read)


class _Values:
    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self._path = path
        self.variables = {name: Shared(partial(self._load, name)) for name in names}

    def _load(self, variable: str) -> Any:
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
        with self.variables[name].use() as value:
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
