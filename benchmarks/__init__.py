"""Batchwell beside its peers. `python -m benchmarks` runs everything; `python -m benchmarks.NAME` runs one part."""

import os
import sys
from pathlib import Path

# So that a bare checkout is enough, in child processes too.
_ROOTS = [str(Path(__file__).parent.parent / part) for part in ("proto", "server", "client")]
sys.path[:0] = [root for root in _ROOTS if root not in sys.path]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_ROOTS, os.environ.get("PYTHONPATH")]))
