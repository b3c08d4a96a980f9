import numpy as np
import pytest
import torch

from batchwell.client import connect
from batchwell.protocol.dtypes import DTYPES
from batchwell.server import serve

ROWS = 50


@pytest.fixture(scope="session")
def arrays():
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(ROWS, 2, 3, generator=generator, dtype=torch.float64) * 100
    dtypes = {name: values.to(getattr(torch, name)) for name in DTYPES}
    dtypes |= {"bool": values > 50, "complex64": (values * (1 + 2j)).cfloat(), "complex128": values * (1 + 2j)}
    return {
        "dtypes": dtypes,
        "scene": {
            "pixels": torch.randint(256, (ROWS, 4, 5, 3), generator=generator, dtype=torch.uint8),
            "label": torch.arange(ROWS) % 3,
            "cam": {"pos": values[:, 0].float(), "lens": {"fov": values[:, 1, 0].float()}},
        },
        "extremes": {
            "time": 1.7e9 + np.arange(ROWS),
            "id": np.full(ROWS, 2**63, np.uint64),
            "fits": np.full(ROWS, 2**63 - 1, np.uint64),
            "depth": np.full(ROWS, 65535, np.uint16),
            "count": np.arange(ROWS) * 10 - 1,
        },
        "wide": {
            "x": torch.randint(256, (9, 2_500_001), generator=generator, dtype=torch.uint8),
            "y": torch.arange(9),
        },
    }


@pytest.fixture(scope="session")
def assorted(arrays):
    with serve(arrays, device="cpu") as server:
        yield server.address


@pytest.fixture
def open_dataset(assorted, transport):
    return lambda name: connect(assorted, name, transport=transport)
