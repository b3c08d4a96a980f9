"""What every benchmark shares: interleaved runs, and a description of the machine."""

import importlib.metadata
import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a machine with a card may lack it
    import psutil

RUNS = 5


def interleaved(trials: Mapping[str, Callable[[], float]], runs: int = RUNS) -> dict[str, float]:
    """The median of each trial's figure. They take turns, so that a drifting machine affects all alike."""
    figures: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(runs):
        for name, trial in trials.items():
            figures[name].append(trial())
            time.sleep(0.05)  # lets work that ran ahead finish
    return {name: statistics.median(values) for name, values in figures.items()}


def rows_per_second(loader: Iterable[Any], seconds: float = 1.0, finish: Callable[[], object] = lambda: None) -> float:
    """Over whole epochs, boundaries included, until `seconds` have passed."""
    rows, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        for batch in loader:
            rows += batch[0].shape[0]
    finish()
    return rows / (time.perf_counter() - start)


def cpu_seconds_per_row(loader: Iterable[Any], epochs: int) -> float:
    """Of all this process's threads."""
    start = time.process_time()
    rows = sum(batch[0].shape[0] for _ in range(epochs) for batch in loader)
    return (time.process_time() - start) / rows


def cpu_seconds(processes: Iterable["psutil.Process"]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def machine() -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ("torch", "numpy", "grpcio", "h5py", "pyarrow", "tensordict", "torchdata")
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        **{name: installed[name] for name in libraries if name in installed},
    }


def show(results: Mapping[str, Any]) -> None:
    print(json.dumps(rounded(results), indent=2), flush=True)


def rounded(value: Any) -> Any:
    """To four significant digits, which is more than any timing here is good for."""
    if isinstance(value, Mapping):
        return {key: rounded(each) for key, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
