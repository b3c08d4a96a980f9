"""Run the benchmarks, each in a process of its own, and write their figures as JSON and as a chart."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.harness import machine, rounded, show

PARTS = (
    "same_host",
    "augmentation",
    "indexing",
    "padding",
    "packing",
    "windows",
    "mixtures",
    "held",
    "map_style",
    "release",
    "waiting",
    "wire",
    "parts",
    "part_memory",
    "crowd",
    "long_link",
    "memory",
    "scale",
    "loading",
    "fast_paths",
    "zarr_loading",
    "images",
    "photos",
    "photo_sharing",
    "photo_loading",
    "pairing",
    "object_store",
    "disk",
    "soak",
    "gpu_loop",
    "gpu",
)

_MEASURE = """
import importlib, json, sys
results = importlib.import_module("benchmarks." + sys.argv[1]).measure()
print("\\n" + json.dumps(results))
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="the folder to write to")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for part in arguments.parts or PARTS:
        print(f"{part}...", flush=True)
        output = subprocess.check_output([sys.executable, "-c", _MEASURE, part])
        results[part] = {"machine": machine(), "figures": rounded(json.loads(output.splitlines()[-1]))}
        show(results[part]["figures"])
        path.write_text(json.dumps(results, indent=2) + "\n")
    if "same_host" in (arguments.parts or PARTS):
        draw(results["same_host"], arguments.out / "chart.png")
    print(f"The figures are in {path}.")


if __name__ == "__main__":
    main()
