"""The files of docker/verify, in which every value tells its row.

usage: verify_data.py write    makes them in the working folder
       verify_data.py check    reads the photos and sequences from their server
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

import batchwell as bw

ROWS = 40


def photo(row: int) -> np.ndarray:
    return np.full((48 + row, 96 - row, 3), (5 * row, 100, 250 - 5 * row), np.uint8)


def sequence(row: int) -> np.ndarray:
    return np.arange(row, 3 * row + 5, dtype=np.int16)


def write() -> None:
    rows = np.arange(32_768)  # 128 MiB, twice a container's /dev/shm
    np.savez("train.npz", x=rows[:, None].astype(np.float32).repeat(1024, axis=1), y=rows)
    for folder in ("photos", "audio"):
        Path(folder).mkdir()
    for row in range(ROWS):
        Image.fromarray(photo(row)).save(f"photos/{row:02}.{('jpg', 'png', 'webp')[row % 3]}", quality=95)
        soundfile.write(f"audio/{row:02}.flac", sequence(row), 16_000)
    Path("text.jsonl").write_text("".join(json.dumps({"tokens": sequence(row).tolist()}) + "\n" for row in range(ROWS)))


def check() -> None:
    photos = bw.connect(name="photos", timeout=120)
    loader = photos.batches(8, ("image", bw.ROW), device="cpu", transform=bw.augment.ResizedCrop(32))
    samples = {int(row): image for images, rows in loader for image, row in zip(images, rows, strict=True)}
    for row in range(ROWS):
        assert samples[row].shape == (3, 32, 32)
        pixels = samples[row].permute(1, 2, 0).numpy() * 255
        assert np.allclose(pixels, photo(row)[0, 0], atol=3), f"photo {row} is wrong"
    print(f"photos: {ROWS} rows by {loader.transport}")

    for name, field, scale in (("text", "tokens", 1), ("audio", "audio", 32_768)):
        loader = bw.connect(name=name).batches(8, (field, bw.Lengths(field), bw.ROW), device="cpu")
        samples = {int(row): values[:length] for batch in loader for values, length, row in zip(*batch, strict=True)}
        for row in range(ROWS):
            assert np.array_equal(samples[row].numpy() * scale, sequence(row)), f"row {row} of {name} is wrong"
        print(f"{name}: {ROWS} rows by {loader.transport}")


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]]()
