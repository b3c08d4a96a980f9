"""What a command was asked to do, once flags, variables and the TOML file are laid over each other."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from batchwell.cli import config_file, options
from batchwell.cli.config_file import ConfigFile
from batchwell.cli.options import Values
from batchwell.protocol.errors import InputError, unknown_name
from batchwell.server.settings import PartNumber, Settings

if TYPE_CHECKING:
    from batchwell.server.planning import ReadOptions
    from batchwell.server.planning.plan import DatasetSpec

_LONGEST_TOKEN = 4096


@dataclass(frozen=True)
class Configuration:
    flags: Values
    variables: Values
    file: ConfigFile

    @classmethod
    def gather(cls, flags: Values) -> "Configuration":
        flags, variables = options.from_flags(flags), options.from_variables()
        path = (variables | flags).get("config")
        return cls(flags, variables, config_file.read(path) if path else ConfigFile())

    @property
    def values(self) -> Values:
        return self.file.values | self.variables | self.flags

    def settings(self) -> Settings:
        values: Values = self.values | {"token": self._token(), "part": self.part()}
        return Settings(**{each.name: values[each.name] for each in fields(Settings) if each.name in values})

    def part(self) -> PartNumber | None:
        for values, origin in (
            (self.flags, "--part: "),
            (self.variables, f"{options.PART.variable}: "),
            (self.file.values, f"{self.file.path}: part: "),
        ):
            if "part" in values:
                with _blamed_on(origin, instead_of="--part: "):
                    return PartNumber.parse(values["part"])
        return None

    def specs(self) -> list["DatasetSpec"]:
        from batchwell.server.planning import specs_from_sources

        common = self._read_options()
        overrides = {name: self._read_options(name) for name in self.file.datasets}
        if not (sources := self.values.get("sources")):
            raise InputError(
                "There is nothing to serve. Name a file or a folder of images, as in 'batchwell serve "
                "train.h5', or list 'sources' in a --config file."
            )
        with self._where_sources_start():
            cache_dir = self.values.get("cache_dir")
            specs = specs_from_sources(sources, common, cache_dir=cache_dir)
            names = [spec.name for spec in specs]
            if used := {name: each for name, each in overrides.items() if name in names}:
                specs = specs_from_sources(sources, common, used, cache_dir)
        for name in overrides:
            if name not in names and name not in self.file.sourced:
                raise InputError(
                    f"{self.file.path}: [datasets.{name}] has no 'source', and sets options for nothing. "
                    + unknown_name("dataset", name, names)
                )
        return specs

    @contextlib.contextmanager
    def _where_sources_start(self) -> Iterator[None]:
        """Only the disk can tell which part of a SOURCE is its path, so the file's are read in its folder."""
        if self.file.path is None or "sources" in self.variables | self.flags:
            yield
        else:
            with _blamed_on(f"{self.file.path}: "), contextlib.chdir(self.file.path.parent):
                yield

    def _read_options(self, dataset: str | None = None) -> "ReadOptions":
        from batchwell.server.planning import ReadOptions

        in_file = self.file.values | (self.file.datasets[dataset] if dataset is not None else {})
        table = "" if dataset is None else f", [datasets.{dataset}]"
        chosen = {}
        for option in options.READING:
            for values, origin in (
                (in_file, f"{self.file.path}{table}: {option.key}: "),
                (self.variables, f"{option.variable}: "),
                (self.flags, f"--{option.key}: "),
            ):
                if option.name in values:
                    chosen[option.name] = values[option.name]
                    with _blamed_on(origin, instead_of=f"--{option.key}: "):
                        ReadOptions.parse(**{option.name: values[option.name]})
        return ReadOptions.parse(**chosen)

    def _token(self) -> str | None:
        variable = os.environ.get("BATCHWELL_TOKEN", "").strip()
        if path := (self.variables | self.flags).get("token_file"):
            return read_token(path)
        if not variable and (path := self.file.values.get("token_file")):
            return read_token(path)
        return variable or None


@contextlib.contextmanager
def _blamed_on(origin: str, instead_of: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(origin + str(error).removeprefix(instead_of)) from None


def read_token(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_LONGEST_TOKEN + 1)
    token = content.decode("utf-8-sig", "replace").strip()
    if not token:
        raise InputError(f"The token file {path} is empty. Write a token into it: openssl rand -hex 32")
    if len(content) > _LONGEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise InputError(f"The token file {path} must hold one line of at most {_LONGEST_TOKEN:,} ASCII characters.")
    return token
