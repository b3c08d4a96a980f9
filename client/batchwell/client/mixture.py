"""Several datasets as one: end to end, or blended by weight."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NoReturn

from batchwell.client.arguments import checked_integer, checked_seed
from batchwell.client.dataset import Dataset
from batchwell.client.decode.options import DecodeOptions
from batchwell.client.devices import DeviceArgument
from batchwell.client.epochs import ranks
from batchwell.client.epochs.feeder import EpochBatches
from batchwell.client.epochs.mixture_state import MixtureState
from batchwell.client.epochs.passes import Pass
from batchwell.client.fields import FieldInfo
from batchwell.client.loader_arguments import explains_loader_arguments
from batchwell.client.rows.joined import Joined, Part
from batchwell.client.rows.sampling import Sampling
from batchwell.client.rows.selection import Selection
from batchwell.client.stream import BatchStream
from batchwell.protocol.errors import BatchwellError, unknown_name
from batchwell.protocol.sampling.mixed import MOST_ROWS, Mixed, MixedPart

_LOADED_TOO_LATE = (
    "The loaded state moves the mixture's parts, which the running workers of a DataLoader cannot learn. Load it "
    "before the loader starts them, or make a new loader."
)


def concat(*datasets: Dataset) -> Dataset:
    """The rows of several datasets end to end, from any servers. No data is copied.

    Args:
        *datasets: Datasets, splits, windows or packs.

    Returns:
        A dataset with the fields that they share. `ROW` is a row's number in it, and `PART` says which of `datasets`
        the row is from.

    Raises:
        ValueError: One of them is empty, or they share no field, or disagree on a shared one's shape or classes.

    Example:
        >>> everything = concat(train, validation)
    """
    if not datasets:
        raise TypeError("concat needs at least one dataset.")
    parts = {f"part {index}": _part(f"part {index}", each) for index, each in enumerate(datasets)}
    name = " + ".join(part.origin.description.name for part in parts.values())
    return _whole(Joined(name, parts, keeps_row_numbers=False))


def mix(parts: Mapping[str, Dataset], weights: Mapping[str, float] | None = None, rows: int | None = None) -> "Mixture":
    """Blend several datasets by weight, from any servers. No data is copied.

    Each part goes through shuffled epochs of its own, so no row comes twice before all of its part came once. In any
    stretch from the start, each part has its share to within two rows.

    Args:
        parts: Datasets, splits, windows or packs, by name. A saved state keeps a place under each name, so a run may
            resume with other weights, or with parts added or removed.
        weights: For each name, a number of 0 or more. Only their ratios count. By default each part's length.
        rows: In an epoch of the mixture. By default the sum of the parts' lengths.

    Returns:
        A mixture with the fields that the parts share. It has `len` and `batches`.

    Raises:
        ValueError: A weight is missing, negative, not finite or for no part, or all are zero; a part is empty; or the
            parts share no field, or disagree on a shared one's shape or classes.

    Example:
        >>> blend = mix({"web": web, "code": code}, weights={"web": 0.7, "code": 0.3})
        >>> for tokens, part in blend.batches(32, ("tokens", PART)):
        ...     ...
    """
    if not isinstance(parts, Mapping) or not parts or not all(isinstance(name, str) for name in parts):
        raise TypeError(f"mix takes datasets by name, such as {{'web': a, 'code': b}}, not {parts!r:.80}.")
    labelled = {f"part {name!r}": _part(f"part {name!r}", each) for name, each in parts.items()}
    whole = _whole(Joined(f"mix of {', '.join(sorted(parts))}", labelled, keeps_row_numbers=True))
    checked = _checked_weights({name: len(each) for name, each in parts.items()} if weights is None else weights, parts)
    return Mixture(whole, checked, checked_integer("rows", len(whole) if rows is None else rows, 1, MOST_ROWS))


class Mixture:
    """Datasets blended by weight. Get one from `mix`. It holds no data, and can be pickled."""

    def __init__(self, whole: Dataset, weights: dict[str, float], rows: int) -> None:
        self._whole = whole
        self._weights = weights
        self._rows = rows

    def __repr__(self) -> str:
        return f"<Mixture {self._weights}: {len(self):,} rows of {list(self.fields)}>"

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, rows: Any) -> NoReturn:
        raise TypeError("A mixture has no rows of its own. Use its .batches(), or index one of its parts.")

    @property
    def fields(self) -> Mapping[str, FieldInfo]:
        """The fields that the parts share, as `Dataset.fields` tells of them."""
        return self._whole.fields

    @property
    def weights(self) -> Mapping[str, float]:
        """Each part's weight, in the order in which `PART` numbers them."""
        return MappingProxyType(self._weights)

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
        transform: Callable[[Any], Any] | None = None,
        decode: Literal["cpu", "gpu"] = "cpu",
        decode_threads: int | None = None,
        device: DeviceArgument = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "BatchStream[Mixture]":
        """A stream of batches. Each pass over it is the next `len(self)` rows of the blend.

        Args:
            batch_size: Rows in a batch, on each rank.
            fields: A template, as for `Dataset.batches`. `PART` is each sample's part, and `ROW` what that part gives.
            shuffle: If false, each part goes round in its own order.
            seed: With a part's name, it alone decides that part's order. None takes `torch.initial_seed()` now.
            drop_last, pad, transform, decode, decode_threads, device, rank, world_size: As for `Dataset.batches`.
        """
        batch_size = checked_integer("batch_size", batch_size, 1)
        seed = ranks.torch_seed(world_size) if seed is None else checked_seed(seed)
        joined = self._whole._remote
        assert isinstance(joined, Joined)
        parts = dict(zip(self._weights, joined.parts, strict=True))
        mixed = {name: MixedPart(len(part.selection), self._weights[name]) for name, part in parts.items()}
        order = Mixed(mixed, self._rows, seed if shuffle else None)
        stream = _MixtureStream(
            self,
            joined,
            Sampling(Selection(range(self._rows), joined.view), bool(shuffle), seed, None, mixture=order),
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
        stream._mixture = MixtureState(order, {name: part.described.identity for name, part in parts.items()})
        return stream


class _MixtureStream(BatchStream[Mixture]):
    """Its state has a place for each part, and loading one decides where each part's order goes on."""

    _mixture: MixtureState

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, "mixture": self._mixture.save(state)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping) or "mixture" not in state_dict:
            raise ValueError(f"This is not a state from a mixture's stream: {state_dict!r:.200}")
        mixture, state = self._mixture.load(state_dict)
        ours, order = self._mixture.order, mixture.order
        is_changed = (order.start, order.parts) != (ours.start, ours.parts)
        if is_changed and state.get("worker") is not None:
            raise ValueError(
                "The state is a DataLoader worker's, and from other weights, parts or rows than this stream has. Only "
                "a state of the stream itself can change those. If that run began with one, load it here first too."
            )
        if is_changed and self._workers.has_readers():
            raise BatchwellError(_LOADED_TOO_LATE)
        # The parts have been compared one by one.
        super().load_state_dict(
            {**state, "fingerprint": self._description.fingerprint, "rows": self._sampling.identity["rows"]}
        )
        self._mixture = mixture
        if is_changed:
            self._sampling = dataclasses.replace(self._sampling, mixture=order)
            self._feeder = self._feeder.with_sampling(self._sampling)
            self._workers.outdate_copies()  # of workers that are still starting, or that may read another stream

    def _start_pass(self, pass_: Pass) -> EpochBatches:
        if self._workers.is_outdated_copy():
            raise BatchwellError(_LOADED_TOO_LATE)
        return super()._start_pass(pass_)


def _part(label: str, dataset: Any) -> Part:
    if isinstance(dataset, Mixture):
        raise TypeError(f"A mixture cannot be {label} of another. Give its parts to one mix().")
    if not isinstance(dataset, Dataset):
        hint = " To join a list of them, write concat(*datasets)." if isinstance(dataset, list | tuple) else ""
        raise TypeError(f"A dataset from connect() or load() is needed as {label}, not {dataset!r:.80}.{hint}")
    return Part(dataset._remote, dataset._selection)


def _whole(joined: Joined) -> Dataset:
    return Dataset(joined, Selection(range(joined.description.schema.rows), joined.view))


def _checked_weights(weights: Any, parts: Mapping[str, Dataset]) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must give a number for each of {list(parts)} by name, not {weights!r:.80}.")
    for name, weight in weights.items():
        if name not in parts:
            raise ValueError(f"weights: {unknown_name('part', str(name), parts)}")
        if not isinstance(weight, numbers.Real):
            raise TypeError(f"The weight of {name!r} must be a number, not {weight!r:.80}.")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"The weight of {name!r} must be finite and not negative, but is {weight}.")
    if missing := [name for name in parts if name not in weights]:
        raise ValueError(f"weights has none for {missing}. Give every part a weight; 0 pauses it.")
    if not any(map(float, weights.values())):
        raise ValueError("All weights are zero, so no row can be drawn. Give at least one part a positive weight.")
    return {name: float(weights[name]) for name in parts}
