"""Building the stand-in driver, and putting it in a process in the place of the real one."""

import ctypes
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

HERE = Path(__file__).parent
LIVE = ("live_handles", "live_ranges", "live_pinned_bytes", "live_contexts")


def find_header():
    try:
        files = importlib.metadata.files("nvidia-cuda-runtime") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()) for file in files if file.name == "cuda.h"), None)


def find_compiler():
    return shutil.which("cc") or shutil.which("gcc")


def build(folder):
    """Compile the driver, and return the variables that make Python processes use it."""
    library = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-Werror", "-Wl,-soname,libcuda.so.1"]
    include = ["-isystem", find_header().parent]
    subprocess.run([find_compiler(), *flags, *include, HERE / "stand_in.c", "-o", library], check=True)
    path = os.pathsep.join([str(HERE / "site"), os.environ["PYTHONPATH"]])
    return {"STAND_IN_LIBRARY": str(library), "PYTHONPATH": path}


def install():
    """Load the driver, which later requests for its soname then find, and view its memory as CPU tensors."""
    import torch

    from batchwell.protocol.segments import gpu

    def as_tensor(memory):
        interface = memory.__cuda_array_interface__
        view = (ctypes.c_uint8 * interface["shape"][0]).from_address(interface["data"][0])
        view.owner = memory
        return torch.frombuffer(view, dtype=torch.uint8)

    library()
    gpu.torchs_as_tensor, gpu.as_tensor = gpu.as_tensor, as_tensor
    torch.cuda.is_available = lambda: False  # a CUDA build of torch must not take it for a real driver


def pass_on():
    """multiprocessing replaces sys.path, which an embedded server's process takes its own from."""
    sys.path.insert(0, str(HERE / "site"))


def pose_as_trainer(ordinal=0):
    """Make this process's streams take the way of a trainer on that GPU. Their tensors stay on the CPU."""
    from batchwell.client import devices
    from batchwell.protocol.segments.cuda import gpu_uuid

    return mock.patch.object(devices, "gpu_uuid_of", return_value=gpu_uuid(ordinal))


def library():
    return ctypes.CDLL(os.environ["STAND_IN_LIBRARY"])


def counter(name):
    return ctypes.c_long.in_dll(library(), name)


def live():
    """What this process holds of the driver."""
    return {name: counter(name).value for name in LIVE if counter(name).value}
