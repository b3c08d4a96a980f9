"""A segment on a GPU, seen through torch."""

from collections.abc import Sequence

import numpy as np
import torch

from batchwell.protocol.description import Placement
from batchwell.protocol.schema import FieldSpec, Schema
from batchwell.protocol.segments import Bytes, Rows
from batchwell.protocol.segments.cuda import CudaError, Gpu, GpuMemory

# index_select lacks these types in some releases, so they are gathered as others of their width.
_GATHERED_AS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class GpuSegment:
    """No view of the mapping leaves this class: writing to one would fault, and saving one would save all."""

    def __init__(self, descriptor: int, schema: Schema, placement: Placement) -> None:
        memory = _view(GpuMemory(Gpu.with_uuid(placement.gpu_uuid), placement.size, descriptor))
        self.device = memory.device
        self._bytes = {
            field.name: memory[schema.spans[field.name]].view(schema.rows, field.row_bytes) for field in schema.fields
        }
        self._columns = {
            field.name: _typed(memory[schema.spans[field.name]], schema.rows, field) for field in schema.fields
        }

    def gather(self, names: Sequence[str], index: torch.Tensor) -> list[torch.Tensor]:
        """New tensors of these rows, on the current stream and without waiting for it.

        `index` is int64 on `device`. The caller has checked it: a row that does not exist ruins the context.
        """
        tensors = []
        for name in names:
            column, stored = self._columns[name]
            tensor = column.index_select(0, index)
            tensors.append(tensor if stored is None else tensor.view(stored))
        return tensors

    def take(self, name: str, rows: Rows, out: Bytes, skip: int = 0) -> None:
        if not out.size:
            return
        column = self._bytes[name][:, skip : skip + out.shape[1]]
        try:
            index = torch.from_numpy(np.array(rows)).to(self.device)  # torch wants an array that is writable
            torch.from_numpy(out).copy_(column[index])
        except RuntimeError as error:
            raise CudaError(f"gathering on {self.device} failed: {error}") from error

    def read_ahead(self, names: Sequence[str], rows: Rows) -> None:
        pass


def as_tensor(memory: GpuMemory) -> torch.Tensor:
    """The one step that needs torch's CUDA. The tensor keeps `memory` alive."""
    if not torch.cuda.is_available():
        raise CudaError(f"torch {torch.__version__} cannot use CUDA here")
    return torch.as_tensor(memory, device=torch.device("cuda", memory.gpu.ordinal))


def _view(memory: GpuMemory) -> torch.Tensor:
    try:
        try:
            tensor = as_tensor(memory)
        except (RuntimeError, TypeError, ValueError) as error:
            raise CudaError(f"torch cannot view shared memory on {memory.gpu.label}: {error}") from error
        if tensor.data_ptr() != memory.address:
            raise CudaError(f"torch {torch.__version__} copies shared GPU memory instead of viewing it")
    except BaseException:
        memory.release()  # or the traceback would keep the dataset on the card
        raise
    return tensor


def _typed(column: torch.Tensor, rows: int, field: FieldSpec) -> tuple[torch.Tensor, torch.dtype | None]:
    """The column as it is gathered, and the type to view the result as, where that differs."""
    stored: torch.dtype = getattr(torch, field.dtype.name)
    gathered = _GATHERED_AS.get(stored, stored)
    return column.view(gathered).view(rows, *field.shape), None if gathered is stored else stored
