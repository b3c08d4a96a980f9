"""Which release of Batchwell this is."""

import functools


@functools.cache
def release() -> str:
    import importlib.metadata  # slow, and `--help` does not need it

    try:
        return importlib.metadata.version("batchwell")
    except importlib.metadata.PackageNotFoundError:
        return "uninstalled"  # a bare checkout
