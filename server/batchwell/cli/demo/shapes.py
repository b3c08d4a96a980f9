"""The demo's data: noisy pictures of shapes, of random size and place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SIZE = 20


def draw_shapes(count: int) -> dict[str, NDArray[Any]]:
    generator = np.random.default_rng(0)
    radius = generator.uniform(4.5, 7, (count, 1, 1))
    centre = generator.uniform(SIZE / 2 - 2.5, SIZE / 2 + 1.5, (2, count, 1, 1))
    y, x = (np.indices((SIZE, SIZE))[:, None] - centre) / radius
    outlines = {
        "ring": abs(np.hypot(x, y) - 0.8) < 0.25,
        "square": np.maximum(abs(x), abs(y)) < 0.8,
        "cross": (np.minimum(abs(x), abs(y)) < 0.3) & (np.maximum(abs(x), abs(y)) < 1),
        "triangle": (2 * abs(x) < y + 1) & (y < 1),
    }
    kinds = generator.integers(len(outlines), size=count)
    masks = np.stack(list(outlines.values()))[kinds, np.arange(count)]
    pixels = 140 * masks + generator.normal(60, 35, masks.shape)
    return {"image": pixels.clip(0, 255).astype(np.uint8)[:, None], "label": np.array(list(outlines))[kinds]}
