"""A server that belongs to a Python program.

The program loads the data, so its arrays are read where they are, and it hands the segments' descriptors to a child
process that serves them. A helper process makes the CUDA calls of the load.
"""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from batchwell.protocol.errors import BatchwellError, InputError
from batchwell.server.process import abandoned
from batchwell.server.process.child import ServerProcess
from batchwell.server.settings import PartNumber, Settings
from batchwell.server.terminal import printable

if TYPE_CHECKING:
    from batchwell.protocol.description import Description
    from batchwell.server.control.connection import Control
    from batchwell.server.planning.plan import DatasetSpec
    from batchwell.server.progress import Progress

PathText = str | os.PathLike[str]

_MOST_LEFT_OUT_WARNINGS = 10


def serve(
    datasets: Mapping[str, Any],
    *,
    device: str = "auto",
    listen: str = "127.0.0.1:0",
    cache_dir: PathText | None = None,
    socket_dir: PathText | None = None,
    token: str | None = None,
    insecure: bool = False,
    tls_cert: PathText | None = None,
    tls_key: PathText | None = None,
    tls_client_ca: PathText | None = None,
    metrics: str | None = None,
    part: str | None = None,
    workers: int | None = None,
    frozen: bool = False,
    **reading: Any,
) -> "Server":
    """Load datasets and serve them until the `with` ends, `close()` is called or this process ends.

    The server is a process of its own. Files and arrays in host memory reach a GPU without CUDA being initialised
    in this process, so it can still fork.

    Args:
        datasets: Each dataset by name. A value is a path (`PATH[:ARRAYS]`, as for `batchwell serve`), an array, a
            sequence of numbers, text or arrays, a pandas or Arrow table, an open Zarr or HDF5 group, or a nested
            mapping or tuple of these. Arrays may be NumPy's, torch's, CuPy's, Zarr's or anything with DLPack or
            `__array__`, and are copied. A value may also be a map-style dataset, such as torchvision's, whose
            samples are each read once.
        device: Where the data lies: "cpu", "disk", "cuda:0", or "cuda:0,cuda:1" for a copy on each. "auto" takes
            the first with room of every visible GPU, host memory and disk.
        listen: HOST:PORT. Port 0 picks a free one. An address beyond loopback needs `token` or `insecure`.
        cache_dir: A folder that keeps datasets decoded from files, for quick restarts and for `device="disk"`.
        socket_dir: The folder for the socket through which trainers on this host map the data. By default it is
            BATCHWELL_SOCKET_DIR, or else a temporary folder of this user's.
        token: The secret that trainers must send. By default it is BATCHWELL_TOKEN.
        insecure: Allow an address beyond loopback with no token.
        tls_cert: The server's certificate chain, as a PEM file.
        tls_key: Its private key, as a PEM file.
        tls_client_ca: Admit only trainers with a certificate from the authority in this PEM file.
        metrics: HOST:PORT on which to serve Prometheus metrics.
        part: "I/N", to hold only the I-th of N consecutive parts of each dataset, counted from 0. Every server is given
            the same whole datasets, and a trainer gives `connect` the addresses of all.
        workers: How many processes read a map-style dataset. By default one for each core.
        frozen: Accept one draw of a map-style dataset whose samples are random.
        **reading: The reading options of `batchwell serve`, with `_` for `-`, such as `classes="y"`,
            `dtype={"x": "float16"}` or `image_size="224x224"`. They apply to all the datasets.

    Returns:
        The server, which is ready for trainers.

    Raises:
        BatchwellError: A file, an array or an option cannot be served, the data does not fit on `device`, or the
            port is in use; these are also ValueErrors. Or this is not Linux, or the server's process failed.

    Warns:
        UserWarning: An array or a column is left out, or something in the data is probably a mistake. Or an earlier
            server of this process still holds its data, though nothing refers to it and no trainer is using it.

    Example:
        >>> import batchwell as bw, torch
        >>> with bw.serve({"train": {"x": torch.rand(1000, 8), "y": torch.arange(1000)}}) as server:
        ...     for x, y in bw.connect(server.address).batches(100, ("x", "y")):
        ...         pass
    """
    if sys.platform != "linux":
        raise BatchwellError("A Batchwell server needs Linux. Run it in Docker, and connect to it from here.")
    from batchwell.protocol.calls import TOKEN_VARIABLE
    from batchwell.protocol.handles import SOCKET_DIR_VARIABLE
    from batchwell.server.planning import class_warnings
    from batchwell.server.process.gpu_helper import GpuHelper
    from batchwell.server.process.progress import show_progress
    from batchwell.server.storage import store

    for warning in abandoned.new_warnings():  # first, since their memory may be why this load fails
        warnings.warn(warning, stacklevel=2)
    settings = Settings(
        listen=listen,
        socket_dir=_path(socket_dir or os.environ.get(SOCKET_DIR_VARIABLE)),
        token=token if token is not None else os.environ.get(TOKEN_VARIABLE, "").strip() or None,
        insecure=insecure,
        tls_cert=_path(tls_cert),
        tls_key=_path(tls_key),
        tls_client_ca=_path(tls_client_ca),
        metrics=metrics,
        part=None if part is None else PartNumber.parse(part),
    )
    with ExitStack() as on_failure, ExitStack() as descriptors:
        with show_progress() as progress, closing(GpuHelper()) as gpus:
            specs = _specs(datasets, reading, workers, frozen, progress, str(device), _path(cache_dir), settings.part)
            specs = [spec.for_part(settings.part) for spec in specs]
            process = on_failure.enter_context(closing(ServerProcess(settings)))
            stored = store(specs, device=str(device), cache_dir=_path(cache_dir), progress=progress, gpus=gpus)
            for each in stored:
                descriptors.callback(each.close)
        server = Server(process, process.publish(stored), str(device), _path(cache_dir), settings.part)
        for each in stored:
            for warning in warnings_on(each.description, each.warnings):
                warnings.warn(warning, stacklevel=2)
        for warning in class_warnings((each.description.name, each.description.schema) for each in stored):
            warnings.warn(warning, stacklevel=2)
        abandoned.watch(server, process, server.address, [each.description for each in stored])
        on_failure.pop_all()
    return server


def _specs(
    datasets: Mapping[str, Any],
    reading: Mapping[str, Any],
    workers: int | None,
    frozen: bool,
    progress: "Progress",
    device: str,
    cache_dir: Path | None,
    part: PartNumber | None,
) -> "list[DatasetSpec]":
    from batchwell.server.mapstyle import specs_from_objects
    from batchwell.server.planning import ReadOptions

    if part and frozen:
        raise InputError(
            "frozen=True cannot go with part=, since each server would make a draw of its own. "
            "Take the random transforms out of the dataset, or save one draw to files and serve those."
        )
    return specs_from_objects(
        datasets,
        ReadOptions.parse(**reading),
        workers=workers,
        frozen=frozen,
        progress=progress,
        device="auto" if part else device,  # the whole need not fit in memory
        cache_dir=cache_dir,
        is_reused=cache_dir is not None,
    )


def warnings_on(description: "Description", from_reading: Iterable[str]) -> list[str]:
    lines = *from_reading, *_warnings_on_left_out(description.left_out)
    return [f"{printable(description.name)}: {line}" for line in lines]


def _warnings_on_left_out(left_out: Mapping[str, str]) -> list[str]:
    """The command lists these in its table. A program has no table, so it is warned."""
    warned = [f"{name!r} is left out: {reason}" for name, reason in left_out.items()]
    if len(warned) <= _MOST_LEFT_OUT_WARNINGS:
        return warned
    more = len(warned) - _MOST_LEFT_OUT_WARNINGS
    return [*warned[:_MOST_LEFT_OUT_WARNINGS], f"{more:,} more arrays are left out. `batchwell inspect` lists them."]


class Server:
    """A running server, as `serve` returns it. Leaving its `with` block closes it.

    It keeps serving if this object is dropped, until the process that called `serve` ends.

    Attributes:
        address: HOST:PORT, for `connect`.

    Example:
        >>> import batchwell as bw
        >>> server = bw.serve({"train": "train.h5"})
        >>> data = bw.connect(server.address)
        >>> server.close()
    """

    address: str

    def __init__(
        self, process: ServerProcess, address: str, device: str, cache_dir: Path | None, part: PartNumber | None
    ) -> None:
        self._part = part
        self._device = device
        self._cache_dir = cache_dir
        self._process = process
        self.address = address

    def __repr__(self) -> str:
        return f"<Server on {self.address}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def add(
        self,
        name: str,
        value: Any,
        *,
        device: str | None = None,
        workers: int | None = None,
        frozen: bool = False,
        **reading: Any,
    ) -> None:
        """Load another dataset, and serve it. Trainers of the others go on undisturbed.

        A server that was started with `part` holds the same part of this dataset.

        Args:
            name: A name that the server does not have yet.
            value: Whatever `serve` takes as a dataset.
            device: Where the data lies. By default that of `serve`.
            workers, frozen: For a map-style dataset, as in `serve`.
            **reading: Its reading options. Those of `serve` do not apply.

        Raises:
            BatchwellError: As in `serve`, or the name is taken, or the server has stopped. It serves what it did.

        Example:
            >>> server.add("test", "test.h5", classes="y")
        """
        from batchwell.server.process.adding import add_by_name, reporting

        device = str(device or self._device)
        with self._control() as control, reporting() as reporter:
            specs = _specs(
                {name: value}, reading, workers, frozen, reporter.progress, device, self._cache_dir, self._part
            )
            (stored,) = add_by_name(control, specs, reporter, device, self._cache_dir)
        for warning in warnings_on(stored.description, stored.warnings):
            warnings.warn(warning, stacklevel=2)

    def remove(self, name: str) -> None:
        """Stop serving a dataset. Trainers that have it mapped go on, and its memory returns when the last lets go.

        Args:
            name: The dataset.

        Raises:
            BatchwellError: There is no such dataset, which is also a ValueError, or the server has stopped.

        Example:
            >>> server.remove("test")
        """
        with self._control() as control:
            control.ask("remove", name=str(name))

    def _control(self) -> "Control":
        from batchwell.server.control.connection import Control

        # Another server may have the address by now.
        if not (self._process.is_running() and (control := Control.to_address(self.address))):
            raise BatchwellError(f"The server on {self.address} has stopped, or was started by another process.")
        return control

    def close(self) -> None:
        """Stop the server, and wait until it has ended. Its memory is freed once its trainers have unmapped it.

        Calling this again, or in a forked child, does nothing.
        """
        self._process.close()


def _path(given: PathText | None) -> Path | None:
    return Path(given).expanduser() if given else None
