import contextlib

import numpy as np
import pytest
from PIL import Image

from batchwell.server import serve

ROWS = 1001


def arrays():
    """The middle third has no tokens, only the last has the class "c", and "wide" spans several pieces of a hash."""
    rows = np.arange(ROWS)
    lengths = np.where((rows >= ROWS // 3) & (rows < 2 * ROWS // 3), 0, rows * rows % 47)
    return {
        "y": rows,
        "wide": np.random.default_rng(0).integers(256, size=(ROWS, 3001), dtype=np.uint8),
        "kind": ["c" if row > 900 else "ab"[row % 2] for row in rows],
        "episode": rows // 70,
        "tokens": [np.arange(row, row + length, dtype=np.uint16) for row, length in zip(rows, lengths, strict=True)],
        "grid": [np.full((row % 3 + 1, row % 5 + 1), row, np.float32) for row in rows],
        "note": [f"row {row}" for row in rows],
    }


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """The address of one server of the whole, and those of three parts."""
    photos = tmp_path_factory.mktemp("photos")
    for number in range(7):
        (photos / "xyz"[number // 3]).mkdir(exist_ok=True)
        Image.new("RGB", (8 + number, 9), (number, 0, 9)).save(photos / "xyz"[number // 3] / f"{number}.png")
    large_rows = np.random.default_rng(1).integers(256, size=(5, 1_200_001), dtype=np.uint8)
    datasets = {"all": arrays(), "photos": photos, "large rows": {"x": large_rows}, "many": {"y": np.arange(900_000)}}
    with contextlib.ExitStack() as stack:
        whole, *parts = (
            stack.enter_context(serve(datasets, device="cpu", text=["note"], part=part)).address
            for part in (None, "0/3", "1/3", "2/3")
        )
        yield whole, parts
