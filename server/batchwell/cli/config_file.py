"""The TOML file. It is a stored format: every later release must open a file that this one accepts."""

import codecs
import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchwell.cli import options
from batchwell.cli.options import Kind, Option, Values
from batchwell.protocol.errors import InputError, unknown_name
from batchwell.server.sources.urls import redacted

_MOST_BYTES = 16 << 20
_TOP_LEVEL = tuple(option for option in options.ALL if option is not options.CONFIG)


@dataclass(frozen=True)
class ConfigFile:
    path: Path | None = None
    values: Values = field(default_factory=dict)  # its `sources` include those of the datasets' tables
    datasets: dict[str, Values] = field(default_factory=dict)  # the reading options of each [datasets.NAME]
    sourced: frozenset[str] = frozenset()  # the datasets whose table has a `source`


def read(path: Path) -> ConfigFile:
    document = _parse(path)
    tables = document.pop("datasets", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{path}: 'datasets' holds one table for each dataset, headed [datasets.NAME].")
    folder = path.absolute().parent
    values = _values(document, _TOP_LEVEL, folder, str(path))
    datasets, sourced = {}, set()
    for name, table in tables.items():
        where = f"{path}, [datasets.{name}]"
        if "source" in table:
            values.setdefault("sources", []).extend(_named_sources(name, table.pop("source"), where))
            sourced.add(name)
        datasets[name] = _values(table, options.READING, folder, where)
    return ConfigFile(path, values, datasets, frozenset(sourced))


def _named_sources(name: str, source: object, where: str) -> list[str]:
    """A dataset's `source` as the command line would give it."""
    if not name or "/" in name or "=" in name:
        raise InputError(f"{where}: a dataset's name cannot be empty, or hold '/' or '='.")
    paths = source if isinstance(source, dict) else {"": source}
    if not paths or not all(isinstance(path, str) and path for path in paths.values()):
        raise InputError(
            f"{where}: 'source' takes a path or a glob in quotes, or a table like "
            f'{{ x = "images.npy", y = "labels.npy" }}, not {redacted(repr(source))}.'
        )
    return [f"{name}/{field}={path}" if field else f"{name}={path}" for field, path in paths.items()]


def _parse(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES or (b"\0" in content and not _is_utf16(content)):
        raise InputError(f"{path} is not a TOML file. To serve it, name it without --config.")
    try:
        # Windows editors and PowerShell write byte-order marks, which tomllib refuses.
        text = content.decode("utf-16" if _is_utf16(content) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None


def _is_utf16(content: bytes) -> bool:
    return content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _syntax_hint(text: str, message: str) -> str:
    found = re.search(r"line (\d+)", message)
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return " That line has curly quotes: type straight ones."
    if re.search("[\xa0\u200b\u3000]", line):
        return " That line has an unusual space, as copying from a web page leaves: type a plain one."
    if line.startswith("```"):
        return " Remove the ``` lines around it."
    if "\\" in line:
        return " Put text with backslashes in single quotes."
    if "Invalid value" in message:
        return " Text needs quotes, and a switch is true or false."
    return ""


def _values(table: dict[str, Any], allowed: Iterable[Option], folder: Path, where: str) -> Values:
    by_key = {option.key: option for option in allowed}
    values: Values = {}
    for key, value in table.items():
        option = by_key.get(key.replace("_", "-"))
        if option is None:
            raise InputError(f"{where}: {_unknown_key(key, list(by_key))}")
        if option.name in values:
            raise InputError(f"{where}: {option.key!r} is set twice, with '-' and with '_'. Remove one.")
        values[option.name] = _convert(option, value, folder, f"{where}: {key!r}")
    return values


def _unknown_key(key: str, known: list[str]) -> str:
    if key == "token":
        return "the token does not belong in this file. Use 'token-file', or set BATCHWELL_TOKEN."
    if key != "sources" and any(key.replace("_", "-") == option.key for option in _TOP_LEVEL):
        return f"{key!r} applies to the whole server. Move it above the first [datasets.NAME] line."
    return unknown_name("key", key, [*known, "datasets" if "listen" in known else "source"])


def _convert(option: Option, value: object, folder: Path, subject: str) -> object:
    match option.kind, value:
        case Kind.SWITCH, bool():
            return value
        case Kind.SWITCH, _:
            expected = "true or false, without quotes"
        case _, "":
            raise InputError(f"{subject} is empty. Give it a value, or remove it.")
        case _ if option in options.READING:  # ReadOptions checks these, and takes them as `serve()` does
            return value
        case Kind.TEXT, str():
            return value
        case Kind.PATH, str(text) if "\0" not in text:
            return folder / os.path.expanduser(text)
        case Kind.LIST, str():
            return [value]
        case Kind.LIST, list(items) if all(isinstance(item, str) for item in items):
            return items
        case Kind.LIST, _:
            expected = f"{option.metavar} in quotes, or a list of those"
        case _:
            expected = f"{option.metavar} in quotes"
    raise InputError(f"{subject} takes {expected}, not {redacted(repr(value))}.")
