"""From SOURCEs, or the values given to `serve()`, to one spec a dataset."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from batchwell.protocol.errors import InputError, unknown_name
from batchwell.server.formats.memory.kinds import path_if_zarr_folder
from batchwell.server.formats.memory.tree import describe_value
from batchwell.server.formats.registry import files_under, wrap_read_errors
from batchwell.server.planning.audio_shards import with_common_audio
from batchwell.server.planning.blank_columns import with_blanks_filled
from batchwell.server.planning.columns import Shard
from batchwell.server.planning.links import check_links
from batchwell.server.planning.list_shapes import with_common_shapes
from batchwell.server.planning.parts import Part
from batchwell.server.planning.plan import DatasetSpec, Identity, ObjectSource, Plan
from batchwell.server.planning.planner import make_plan
from batchwell.server.planning.selection import matches
from batchwell.server.planning.settings import IMAGE_OPTIONS, FieldSettings, Mention, image_options, mentions
from batchwell.server.progress import Progress
from batchwell.server.sources.options import ReadOptions, flag
from batchwell.server.sources.source import Location, parse_location, parse_source, split_name

_FOLDER_OPTIONS = ("label_from_name", "skip_bad")


@dataclass(frozen=True, eq=False)
class _Input:
    """Files or arrays that give a dataset all its fields, or those under `field`."""

    field: str
    location: Location | None = None
    value: Any = None


def specs_from_sources(
    sources: Sequence[str],
    options: ReadOptions,
    overrides: Mapping[str, ReadOptions] = {},
    cache_dir: Path | None = None,
) -> list[DatasetSpec]:
    """One spec for each dataset that the SOURCEs name. `overrides` holds a dataset's complete options."""
    inputs: dict[str, list[_Input]] = defaultdict(list)
    for source in [parse_source(text, cache_dir) for text in sources]:
        for other in inputs[source.dataset]:
            if other.location and other.field == source.field:
                name = f"{source.dataset}/{source.field}".rstrip("/")
                raise InputError(
                    f"{other.location.text} and {source.location.text} are both called {name!r}. Name each, "
                    f"as in NAME=PATH or {source.dataset}/FIELD=PATH, or join shards with a quoted glob, as in "
                    f"'{name}=shards/*.h5'"
                )
        inputs[source.dataset].append(_Input(source.field, source.location))
    for name in overrides:
        if name not in inputs:
            raise InputError(f"Options are set for a dataset. {unknown_name('dataset', name, inputs)}")
    return _Request(inputs, {name: overrides.get(name, options) for name in inputs}).specs()


def specs_from_values(
    datasets: Mapping[str, Any], options: ReadOptions, cache_dir: Path | None = None
) -> list[DatasetSpec]:
    """One spec for each value: a path or `Location`, an array, an `ObjectSource`, or nested arrays and paths."""
    if not isinstance(datasets, Mapping):
        raise InputError("Give the datasets by name, as in {'train': 'train.h5'} or {'train': {'x': x}}.")
    inputs: dict[str, list[_Input]] = defaultdict(list)
    for key, value in datasets.items():
        name, field = split_name(key)
        if isinstance(value, Location):
            inputs[name].append(_Input(field, value))
            continue
        value = path_if_zarr_folder(value)
        if isinstance(value, list | tuple) and any(map(_is_path, value)):
            raise InputError(f"Dataset {name!r} is a list of paths. Join shards with a glob: 'shards/*.h5'")
        paths = {field: value} if _is_path(value) else {}
        if isinstance(value, dict):
            value = {each: path_if_zarr_folder(member) for each, member in value.items()}
            paths = {f"{field}/{each}".lstrip("/"): path for each, path in value.items() if _is_path(path)}
            value = {each: arrays for each, arrays in value.items() if not _is_path(arrays)}
        if not paths or (isinstance(value, dict) and value):
            inputs[name].append(_Input(field, value=value))
        inputs[name] += [_Input(each, parse_location(os.fsdecode(path), cache_dir)) for each, path in paths.items()]
    return _Request(inputs, dict.fromkeys(inputs, options)).specs()


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


class _Request:
    """The datasets of one server, which share their options."""

    def __init__(self, inputs: Mapping[str, list[_Input]], options: Mapping[str, ReadOptions]) -> None:
        if not inputs:
            raise InputError("There is nothing to serve. Give at least one file, folder or array.")
        self._inputs = inputs
        self._options = options
        self._matched: dict[str, set[Mention]] = {}
        self._fields: dict[str, list[str]] = {}
        self._early_plans: dict[str, Plan] = {}  # made to check another dataset's options, and not yet asked for
        self._classes: dict[str, Mapping[str, Sequence[str]]] = {}  # by dataset and column
        self._files: dict[str, tuple[Path | str, ...]] = {}

    def specs(self) -> list[DatasetSpec]:
        return [self._spec(name) for name in self._inputs]

    def _spec(self, name: str) -> DatasetSpec:
        """A cache entry also depends on the datasets whose classes it takes."""
        datasets = [name, *self._class_sources(name)]
        origins = [_origin(self._inputs[each]) for each in datasets]
        options = [asdict(self._options[each]) for each in datasets]
        items = [item for each in datasets for item in self._inputs[each]]
        if versions := [identity.version for identity in map(_identity, items) if identity]:
            options[0]["versions"] = versions
        return DatasetSpec(
            name,
            partial(self._plan, name),
            origins[0] if all(origins) else None,
            json.dumps(options[0] | {"class_sources": [origins[1:], options[1:]]}, sort_keys=True),
            partial(_list_files, items),
            partial(_download, items),
        )

    def _class_sources(self, name: str) -> list[str]:
        """The dataset that `--classes-from` names for this one, then the one that it names for that, and so on."""
        chain = [name]
        while (source := self._options[chain[-1]].classes_from) not in (None, chain[-1]):
            if source not in self._inputs:
                raise InputError(f"--classes-from: {unknown_name('dataset', source, self._inputs)}")
            if source in chain:
                raise InputError(f"--classes-from: {source!r} and {chain[-1]!r} take their classes from each other.")
            chain.append(source)
        return chain[1:]

    def _plan(self, name: str) -> Plan:
        plan = self._early_plans.pop(name, None) or self._make_plan(name)
        plan.warnings.extend(self._idle_options(name, plan))
        for mention in mentions(self._options[name]):
            sharing = [name, *(other for other, own in self._options.items() if mention in mentions(own))]
            if not any(mention in self._matched_in(other) for other in sharing):
                option, pattern = mention
                if pattern in plan.left_out:
                    raise InputError(f"{flag(option)}: {pattern!r} is left out: {plan.left_out[pattern]}")
                kind = "column of single numbers" if option == "stack" else "field"
                known = dict.fromkeys(field for other in sharing for field in self._fields[other])
                if option in IMAGE_OPTIONS and any(matches(pattern, field) for field in known):
                    raise InputError(f"{flag(option)}: {pattern!r} is not read from image files. Leave the option out.")
                raise InputError(f"{flag(option)}: {unknown_name(kind, pattern, known)}")
        return plan

    def _idle_options(self, name: str, plan: Plan) -> Iterator[str]:
        """Warnings on options that no source of any dataset has a use for."""
        options = self._options[name]
        locations = [item.location for inputs in self._inputs.values() for item in inputs if item.location]

        def given(*names: str) -> str:
            return " and ".join(flag(option) for option in names if getattr(options, option))

        has_glob = any(location.pattern for location in locations)
        if options.sample_per_file and not has_glob and not any(location.path.is_dir() for location in locations):
            yield "Only globs are affected by --sample-per-file, and there is none. Keep a glob in quotes."
        if (flags := given("join", "skip_unmatched")) and all(len(inputs) == 1 for inputs in self._inputs.values()):
            yield f"Only a dataset of several sources, as d/image=PATH d/label=PATH, is affected by {flags}."
        if not given(*IMAGE_OPTIONS, *_FOLDER_OPTIONS) or (options.sample_per_file and has_glob):
            return
        paths = [path for location in locations for path in location.files()]
        has_tiff = any(path.suffix.lower() in (".tif", ".tiff") for path in paths)
        flags = given(*(() if has_tiff else IMAGE_OPTIONS), *_FOLDER_OPTIONS)
        if any(shard.contents.images or shard.contents.names_are_keys for shard in plan.shards):
            flags = given("label_from_name")
        if flags and not any(path.is_dir() for path in paths):
            yield f"Only folders of images are affected by {flags}, and there is none."

    def _matched_in(self, name: str) -> set[Mention]:
        if name not in self._matched:
            self._early_plans[name] = self._make_plan(name)
        return self._matched[name]

    def _make_plan(self, name: str) -> Plan:
        options = self._options[name]
        source = next(iter(self._class_sources(name)), "")
        if source:
            self._matched_in(source)  # which plans it
        settings = FieldSettings(options, self._classes.get(source))
        plan = make_plan(name, [_open(name, item, options, settings) for item in self._inputs[name]], settings, options)
        self._fields[name] = list(plan.schema.all_fields)
        self._matched[name] = settings.matched
        self._classes[name] = settings.found_classes
        self._files[name] = (*plan.files, *self._files.get(source, ()))
        return replace(plan, files=self._files[name])


def _open(name: str, item: _Input, options: ReadOptions, settings: FieldSettings) -> Part:
    if item.location is None:
        label = f"Dataset {name!r}"
        is_object = isinstance(item.value, ObjectSource)
        contents = item.value.contents(options) if is_object else describe_value(item.value, label, options)
        return Part([Shard(label, contents)], item.field, None)
    if not (paths := item.location.files()):
        raise InputError(f"{item.location.text}: there is no such file any more.")
    matched: set[Mention] = set()
    options = replace(options, image=image_options(options, item.field, matched))
    if options.sample_per_file and item.location.pattern and not paths[0].is_dir():
        shards = [Shard.of_samples(item.location, paths, options)]
    else:
        shards = [Shard.open(path, options) for path in paths]
    check_links(item.location, shards)
    if len(shards) > 1:
        shards = with_common_audio(with_common_shapes(with_blanks_filled(shards)))
    if any(array.takes_image_options for array in shards[0].contents.arrays):
        settings.matched |= matched
    if any(shard.contents.images for shard in shards):
        from batchwell.server.planning.images import with_image_arrays  # which loads Pillow

        shards = with_image_arrays(shards, item.field, item.location.selector, options, settings.matched)
    return Part(shards, item.field, item.location)


def _origin(inputs: list[_Input]) -> str | None:
    entries: list[list[Any]] = []
    for item in inputs:
        if identity := _identity(item):
            entries.append([item.field, identity.origin])
            continue
        if (location := item.location) is None:
            return None
        # The last step is not resolved, so that a link to the newest file stays one source.
        path = os.path.normpath(location.path.parent.resolve() / location.path.name)
        entries.append([item.field, path, location.pattern, location.selector])
    return json.dumps(entries)


def _identity(item: _Input) -> Identity | None:
    return item.value.identity() if isinstance(item.value, ObjectSource) else None


def _download(inputs: list[_Input], progress: Progress | None) -> None:
    for item in inputs:
        if item.location and item.location.download:
            item.location.download.complete(progress)


def _list_files(inputs: list[_Input]) -> tuple[str, ...]:
    files: list[str] = []
    for item in inputs:
        for path in item.location.files() if item.location else ():
            with wrap_read_errors(path):
                files += files_under(path)
    return tuple(files)
