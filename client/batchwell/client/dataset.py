"""A served dataset, or some of its rows, as a trainer sees it."""

import numbers
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from torch import Tensor

from batchwell.client.arguments import checked_integer, checked_seed
from batchwell.client.decode.options import DecodeOptions
from batchwell.client.devices import DeviceArgument, resolve_device
from batchwell.client.epochs import ranks
from batchwell.client.fields import Field, FieldInfo
from batchwell.client.link.endpoint import Endpoint, parse_addresses
from batchwell.client.link.remote import TRANSPORTS, Remote
from batchwell.client.link.tls import Tls, TlsArgument
from batchwell.client.loader_arguments import explains_loader_arguments
from batchwell.client.reading import Reader
from batchwell.client.rows import splitting
from batchwell.client.rows.joined import Joined, Origin
from batchwell.client.rows.packs import PackView
from batchwell.client.rows.sampling import Buckets, Sampling
from batchwell.client.rows.selection import Grouping, Selection
from batchwell.client.rows.windows import WindowView, episode_edges
from batchwell.client.statistics import mean_std
from batchwell.client.stream import BatchStream
from batchwell.client.weights import weights_upload
from batchwell.protocol.description import Location
from batchwell.protocol.sampling.packs import STRATEGIES
from batchwell.protocol.schema import AnySpec, VaryingSpec
from batchwell.protocol.segments import Rows, as_rows


def connect(
    address: str | Sequence[str] | None = None,
    name: str | None = None,
    *,
    transport: Literal["auto", "shared", "wire"] = "auto",
    token: str | None = None,
    tls: TlsArgument = None,
    timeout: float | None = None,
) -> "Dataset":
    """Open a dataset on a server.

    Args:
        address: HOST:PORT, or a list of replicas or of the servers of a dataset's parts. For parts, a host name stands
            for all its addresses. By default `BATCHWELL_ADDRESS`, then "localhost:50051".
        name: The dataset, where the server has more than one.
        transport: "shared" raises where it cannot map the server's copy, "wire" never maps, and "auto" maps
            where it can.
        token: By default `BATCHWELL_TOKEN`.
        tls: True, the path of the authority's certificate, or {"ca": PATH, "cert": PATH, "key": PATH}.
        timeout: Seconds to wait for a lost or loading server. By default 600, but 5 for one that never answered.

    Returns:
        All the dataset's rows.

    Raises:
        ServerUnavailable: No server, or none for one of the parts, was ready within the timeout.
        DatasetChanged: The servers listed hold different data.
        BatchwellError: The token is wrong, a part is doubled in place of another, or
            `transport="shared"` cannot map the server's copy.
        ValueError: An argument is malformed, or the server has no dataset of that name.

    Example:
        >>> data = connect("localhost:50051", "train")
    """
    if transport not in TRANSPORTS:
        raise ValueError(f"transport must be one of {TRANSPORTS}, not {transport!r}.")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}.")
    files = Tls.from_argument(tls)
    remote = Remote([Endpoint(each, token, files) for each in parse_addresses(address)], name, transport, timeout)
    if transport == "shared" and all(each.location is not Location.GPU for each in remote.description.placements):
        remote.retry(lambda: remote.route(None))  # fail now; for a GPU's copy that depends on the device
    return Dataset(remote, Selection(range(remote.description.schema.rows)))


class Dataset:
    """Rows of a served dataset. Get one from `connect`. It holds no data, and can be pickled."""

    def __init__(self, remote: Origin, selection: Selection) -> None:
        self._remote = remote
        self._selection = selection
        self._reader = Reader(remote, selection.view)
        ranks.note_dataset(remote.description)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._remote, self._selection, ranks.job_ranks() if get_spawning_popen() else None)

    def __repr__(self) -> str:
        view = f", as {self._selection.view.summary}" if self._selection.view is not None else ""
        return f"<Dataset {self._remote.description.name!r}: {len(self):,} rows of {list(self.fields)}{view}>"

    def __len__(self) -> int:
        return len(self._selection)

    @property
    def rows(self) -> Rows:
        """This dataset's row numbers in the served one. A window has its first row's, and a pack has its own number."""
        rows, view = as_rows(self._selection.rows), self._selection.view
        return rows if view is None else view.row_numbers(rows)

    @property
    def fields(self) -> Mapping[str, FieldInfo]:
        """Each field's `.shape`, `.dtype` (as delivered by default), `.classes` and, for audio, `.sample_rate`.

        The shape is one sample's, with None for each axis that varies.
        """
        return MappingProxyType(self._reader.fields())

    def subset(self, rows: Any) -> "Dataset":
        """Some of these rows. No data is copied.

        Args:
            rows: A slice, a boolean mask, or a sequence, array or tensor of numbers below `len(self)`.

        Returns:
            Those rows, in the order given.

        Raises:
            IndexError: A number is out of range, or the mask has another length.
            TypeError: `rows` is none of those.

        Example:
            >>> sevens = data.subset(data.read("label") == 7)
        """
        return Dataset(self._remote, Selection(self._selection.part(rows), self._selection.view))

    def split(
        self, *fractions: float, seed: int = 0, stratify: str | None = None, shuffle: bool = True
    ) -> tuple["Dataset", ...]:
        """Disjoint parts that cover these rows. They are the same in every process and release.

        Args:
            *fractions: Each part's share. They add up to 1.
            seed: Decides which rows go to which part.
            stratify: A field of labels. Every part then gets its share of each class.
            shuffle: If false, the parts are consecutive and not random, as a series in time needs.

        Returns:
            A dataset for each fraction, with its rows in this one's order.

        Raises:
            ValueError: The fractions do not add up to 1, or `stratify` is no field of labels.

        Example:
            >>> train, test = data.split(0.8, 0.2, stratify="label")
        """
        sizes = splitting.part_sizes(len(self), fractions)
        seed, view = checked_seed(seed), self._selection.view
        if not shuffle:
            if stratify is not None:
                raise ValueError("stratify picks rows from all over the dataset, so it cannot go with shuffle=False.")
            return tuple(map(self.subset, splitting.consecutive(sizes)))
        views = [each.view for each in self._remote.served] if isinstance(self._remote, Joined) else [view]
        if any(isinstance(each, WindowView) and each.overlaps for each in views):
            warnings.warn(
                "These windows overlap, so a shuffled split leaks: its parts share most of their rows. Split the rows "
                "first, with data.split(..., shuffle=False), and then take the windows of each part.",
                stacklevel=2,
            )
        classes = None if stratify is None else self._reader.classes(self._selection, stratify)
        return tuple(map(self.subset, splitting.split(sizes, seed, classes)))

    def windows(self, size: int, stride: int = 1, within: str | None = None) -> "Dataset":
        """Windows of consecutive rows, as for a language model or a forecast. No data is copied.

        Args:
            size: The rows in a window.
            stride: The rows from one window's start to the next one's.
            within: A field, such as an episode's number. No window crosses a change of its value, and the strides
                start afresh at each change.

        Returns:
            A dataset with a row for each window, in which every field has a new first axis of `size`. `ROW` is a
            window's first row.

        Raises:
            ValueError: Not one window fits, or this dataset is itself made of windows or packs.

        Example:
            >>> for tokens in data.windows(1025).batches(32, Field("data", torch.int64)):
            ...     inputs, targets = tokens[:, :-1], tokens[:, 1:]
        """
        size, stride = checked_integer("size", size, 1), checked_integer("stride", stride, 1)
        self._refuse_view("windows")
        if within is None:
            edges = np.array([0, len(self)])
        else:
            edges = episode_edges(self._reader.stored_pieces(self._selection.rows, self._spec("within", within)))
        return self._viewed_as(WindowView(self._selection, size, stride, within, edges))

    def packed(
        self, field: str, length: int, strategy: Literal["best-fit", "concatenate"] = "best-fit", seed: int = 0
    ) -> "Dataset":
        """Packs: rows of one length that hold several samples each, so that little of a batch is padding.

        No value is dropped and no data is copied. `Positions` restarts at each sample or piece of one, and `Mask` is
        false in the padding.

        Args:
            field: The name of a field of sequences. Others of the same lengths are packed alike.
            length: Of every pack.
            strategy: "best-fit" cuts only a sample that is longer than a pack. "concatenate" joins the samples in a
                random order and cuts anywhere, so that only the last pack has padding.
            seed: With the lengths, it alone decides which samples share a pack. They do so in every epoch.

        Returns:
            A dataset with a row for each pack. `ROW` is a pack's number.

        Raises:
            ValueError: The field is no sequence along its first axis alone, or this dataset is itself made of windows
                or packs.

        Example:
            >>> train.packed("tokens", 2048).batches(8, ("tokens", Positions("tokens"), Mask("tokens")))
        """
        length, seed = checked_integer("length", length, 1, 2**32), checked_seed(seed)
        if not isinstance(strategy, str) or strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {tuple(STRATEGIES)}, not {strategy!r}.")
        self._refuse_view("packed")
        spec, specs = self._spec("field", field), self._remote.description.schema.all_fields.values()
        return self._viewed_as(PackView(self._selection, spec, specs, self._lengths, length, strategy, seed))

    def read(self, fields: Any = None, *, device: DeviceArgument = None) -> Any:
        """All these rows at once, in order.

        Args:
            fields: A template, as for `batches`.
            device: By default the current GPU if there is one, else the CPU.

        Returns:
            One batch, in the template's shape.

        Raises:
            ValueError: The template does not fit this dataset.
            ServerUnavailable, DatasetChanged: The server was lost, and did not return with the same data.

        Example:
            >>> x, y = test.read(("x", "y"))
        """
        return self._reader.batch(self._selection.rows, fields, resolve_device(device))

    def __getitem__(self, rows: Any) -> Any:
        """Every field of one sample, or of some rows, on the default device of `read`.

        Args:
            rows: A number, or whatever `subset` takes.

        Returns:
            A `Batch`. For a number, its tensors have no batch axis. Samples that vary in size are not padded, so
            several come as a list, and text comes as strings. A map-style dataset's samples keep their structure.

        Raises:
            IndexError: A number is out of range.

        Example:
            >>> image = data[3].image
        """
        if type(rows) is not int:
            if isinstance(rows, str):
                raise TypeError(f"A dataset is indexed by rows. To get a whole field, use .read({rows!r}).")
            if isinstance(rows, tuple):
                raise TypeError(f"A dataset is indexed by rows alone, not by {rows!r:.80}. For several, pass a list.")
            if isinstance(rows, slice | Sequence) or np.ndim(rows):
                return self._reader.samples(self._selection.part(rows), resolve_device(None))
        return self._reader.sample(self._selection.row(operator.index(rows)), resolve_device(None))

    def mean_std(self, name: str | Field, axis: int | None = 0) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of a field's values as they are delivered, leaving out NaN and padding.

        Args:
            name: A field's name, or a `Field` whose conversion comes first.
            axis: The axis of one sample whose entries are measured apart, such as an image's channels or a table's
                columns. None takes all values together, as any axis does where all of them vary.

        Returns:
            Two CPU tensors with a value for each entry, ready for `Field(mean=, std=)`. The deviation divides by the
            count, and is given as 1 for an entry that never varies. An entry that is always NaN has the mean 0.

        Raises:
            ValueError: There are no rows or no such axis, or the values are complex or infinite.

        Example:
            >>> mean, std = train.mean_std("x")
            >>> test.batches(256, Field("x", mean=mean, std=std, nan=0))
        """
        if not isinstance(name, str | Field):
            raise TypeError(f"mean_std takes one field, by its name or as a Field, not {name!r:.80}.")
        if not len(self):
            raise ValueError("This dataset has no rows, so it has no mean.")
        field = name if isinstance(name, Field) else Field(name)
        return mean_std(field.name, self._reader.pieces(self._selection.rows, field), axis)

    @explains_loader_arguments
    def batches(
        self,
        batch_size: int,
        fields: Any = None,
        *,
        shuffle: bool = True,
        seed: int | None = 0,
        drop_last: bool = False,
        pad: Literal["steps", "batches", "never"] = "steps",
        weights: Any = None,
        bucket_by: str | None = None,
        bucket_rows: int = 4096,
        transform: Callable[[Any], Any] | None = None,
        decode: Literal["cpu", "gpu"] = "cpu",
        decode_threads: int | None = None,
        device: DeviceArgument = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "BatchStream[Dataset]":
        """A stream of batches that takes a DataLoader's place. Each pass over it is the next epoch.

        Args:
            batch_size: Rows in a batch, on each rank.
            fields: A template: names, `Field`s, `Lengths`, `Mask`, `Positions`, `ROW` and `NAME`, alone or in tuples,
                lists, dicts and dataclasses. None gives a `Batch` of all fields of fixed shape, or for a map-style
                dataset what `default_collate` would.
            shuffle: If false, every epoch is in this dataset's own order.
            seed: With the epoch, it alone decides the order. Give every rank the same. None takes
                `torch.initial_seed()` now.
            drop_last: Leave out a last step that has fewer than `world_size * batch_size` rows.
            pad: In such a step, "steps" repeats a row for a rank that would get none, "batches" repeats rows until
                all ranks have as many, and "never" repeats nothing.
            weights: One for each row, or `Balanced(field)`. An epoch is then `len(self)` draws with replacement.
            bucket_by: A field that varies in size. Its samples of like length then share a batch, which needs little
                padding. Where all samples have one size, the order stays as it is.
            bucket_rows: So many positions of the epoch are sorted at a time, up and down in turn. Make it some
                dozens of times `world_size * batch_size`.
            transform: Called on each batch, on its device.
            decode: Where encoded JPEGs are decoded. "gpu" is nvJPEG, and needs torchvision.
            decode_threads: The CPU threads that decode and resize images. By default this rank's share of the cores.
            device: By default the current GPU if there is one, else the CPU.
            rank, world_size: By default those of `torch.distributed` when a pass starts.
        """
        batch_size = checked_integer("batch_size", batch_size, 1)
        if weights is not None and not shuffle:
            raise ValueError("weights make every row a random draw, so they cannot go with shuffle=False.")
        upload = None
        if weights is not None and len(self):
            upload = weights_upload(weights, len(self), lambda name: self._reader.classes(self._selection, name))
        seed = ranks.torch_seed(world_size) if seed is None else checked_seed(seed)
        sampling = Sampling(self._selection, bool(shuffle), seed, upload, self._buckets(bucket_by, bucket_rows))
        return BatchStream(
            self,
            self._remote,
            sampling,
            batch_size,
            fields,
            drop_last=drop_last,
            pad=pad,
            transform=transform,
            decoding=DecodeOptions(decode, decode_threads),
            device=device,
            rank=rank,
            world_size=world_size,
        )

    def _buckets(self, field: str | None, bucket_rows: int) -> Buckets | None:
        bucket_rows = checked_integer("bucket_rows", bucket_rows, 1)
        if field is None:
            return None
        self._refuse_view("bucket_by")
        if not isinstance(spec := self._spec("bucket_by", field), VaryingSpec):
            if spec.shape:  # lists that happen to be of one length, as in a small test set, are sorted already
                return None
            raise ValueError(f"bucket_by needs a field that varies in size, but all of {field!r} is {spec.shape}.")
        return Buckets(field, bucket_rows, self._lengths(field))

    def _lengths(self, name: str) -> Rows:
        """Of each row along a field's varying axis, or the product if several vary."""
        lengths: Rows = self._reader.sizes(name, self._selection.rows).prod(1)
        return lengths

    def _spec(self, argument: str, name: Any) -> AnySpec:
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be the name of a field, not {name!r:.80}.")
        return self._remote.description.field_named(name)

    def _viewed_as(self, view: Grouping) -> "Dataset":
        return Dataset(self._remote, Selection(range(view.rows), view))

    def _refuse_view(self, what: str) -> None:
        if isinstance(self._remote, Joined) and what != "bucket_by":
            raise ValueError(f"This dataset is joined from several. Use {what} on each of them, and then concat those.")
        if (view := self._selection.view) is not None:
            raise ValueError(f"This dataset is {view.summary}. Use {what} on the dataset that those were made from.")


def _unpickled(remote: Origin, selection: Selection, parent_ranks: ranks.Ranks | None) -> Dataset:
    if parent_ranks:
        ranks.inherit(parent_ranks)
    return Dataset(remote, selection)
