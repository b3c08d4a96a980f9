"""The one table of options. Each entry gives a flag, a BATCHWELL_* variable and a key of the TOML file."""

import enum
import inspect
import os
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwell.protocol.errors import InputError

Values = dict[str, Any]  # by option name, and only those that were given
Command = Callable[..., None]

_TRUTHS = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)


class Kind(enum.Enum):
    TEXT = enum.auto()
    PATH = enum.auto()
    SWITCH = enum.auto()
    LIST = enum.auto()  # the flag may be repeated
    PER_FIELD = enum.auto()  # likewise, but a later value for all fields replaces an earlier one


@dataclass(frozen=True)
class Option:
    name: str
    kind: Kind
    metavar: str | None
    help: str

    @property
    def key(self) -> str:
        return self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"BATCHWELL_{self.name.upper()}"


SOURCES = Option(
    "sources",
    Kind.LIST,
    "SOURCE",
    "A file, a glob of shards or a folder, by path or URL: train.h5, test=digits.h5:test, pets=photos/, mnist/x=x.npy.",
)
CONFIG = Option("config", Kind.PATH, "FILE.toml", "Take sources and options from this file.")
LOG_FORMAT = Option("log_format", Kind.TEXT, "plain|json", "Of the log on standard error.")
PART = Option("part", Kind.TEXT, "I/N", "Hold only the I-th of N consecutive parts of each dataset, counted from 0.")

SERVING = (
    Option("listen", Kind.TEXT, "HOST:PORT", "127.0.0.1:50051 by default. Port 0 picks a free one."),
    Option("device", Kind.TEXT, "DEVICE", "Where the data lies: auto (default), cpu, disk, cuda:0,cuda:1..."),
    PART,
    Option("cache_dir", Kind.PATH, "FOLDER", "Keep decoded datasets here, for quick restarts."),
    Option("socket_dir", Kind.PATH, "FOLDER", "For the socket through which local trainers map the data."),
    Option("metrics", Kind.TEXT, "HOST:PORT", "Serve Prometheus metrics here."),
    LOG_FORMAT,
)
ACCESS = (
    Option("token_file", Kind.PATH, "FILE", "Holds the token that trainers need. Or set BATCHWELL_TOKEN."),
    Option("insecure", Kind.SWITCH, None, "Allow an address beyond loopback with no token."),
    Option("tls_cert", Kind.PATH, "FILE", "The server's certificate chain (PEM)."),
    Option("tls_key", Kind.PATH, "FILE", "The certificate's private key (PEM)."),
    Option("tls_client_ca", Kind.PATH, "FILE", "Admit only trainers with a certificate from this authority."),
)
READING = (
    Option("dtype", Kind.LIST, "[FIELD=]TYPE", "Store that field, or all floating fields, as TYPE."),
    Option("classes", Kind.LIST, "FIELD[=A,B,...]", "Turn a field's values into class codes 0..K-1."),
    Option("sample_axis", Kind.LIST, "[FIELD=]first|last", "Where the samples lie."),
    Option("axes", Kind.TEXT, "matlab|hdf5", "A v7.3 file in MATLAB's axis order (default), or h5py's."),
    Option("ignore_attribute", Kind.LIST, "NAME", "Read HDF5 and Zarr arrays as if they lacked this attribute."),
    Option("raw", Kind.TEXT, "TYPE", "Files with no header hold little-endian values of this type, such as uint16."),
    Option("stack", Kind.LIST, "NAME=GLOB[,GLOB]", "Join scalar columns into one vector."),
    Option("classes_from", Kind.TEXT, "DATASET", "Give class fields the codes that they have in this dataset."),
    Option("times", Kind.LIST, "FIELD[=FORMAT]", "Serve dates in text as seconds since 1970."),
    Option("text", Kind.LIST, "FIELD", "Serve the field as text, and not as classes or numbers."),
    Option("encoding", Kind.TEXT, "NAME", "Of text files, such as cp1251. Unicode and Windows-1252 are detected."),
    Option("csv", Kind.LIST, "KEY=VALUE", "Settle a CSV's header, units, total, quotes, zeros (yes|no) or decimal."),
    Option("image_size", Kind.PER_FIELD, "[FIELD=]HxW", "Resize images to this height and width."),
    Option("image_fit", Kind.PER_FIELD, "[FIELD=]FIT", "crop (the default), pad, stretch, or keep: only shrink."),
    Option("image_store", Kind.PER_FIELD, "[FIELD=]decoded|encoded", "Pixels, or files. Mixed sizes mean encoded."),
    Option("image_mode", Kind.PER_FIELD, "[FIELD=]MODE", "grey, rgb, rgba, rgba-weighted, or palette for masks."),
    Option("label_from_name", Kind.TEXT, "REGEX", "A file's label is the first group matched in its name."),
    Option("skip_bad", Kind.SWITCH, None, "Leave out samples whose files cannot be decoded."),
    Option("sample_per_file", Kind.SWITCH, None, "Each file of a glob is one sample, and not a shard."),
    Option("join", Kind.TEXT, "COLUMN|position", "Pair a dataset's sources by this column of names, or in order."),
    Option("skip_unmatched", Kind.SWITCH, None, "Leave out samples whose name has no partner in another source."),
)
ALL = (SOURCES, CONFIG, *SERVING, *ACCESS, *READING)


def takes(**panels: Iterable[Option]) -> Callable[[Command], Command]:
    """Show typer the sources, `--config` and these options in place of a command's `**flags`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [
            _parameter(SOURCES, None),
            _parameter(CONFIG, None),
            *(each for each in signature.parameters.values() if each.kind is each.KEYWORD_ONLY),
            *(_parameter(option, panel) for panel, options in panels.items() for option in options),
        ]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _parameter(option: Option, panel: str | None) -> inspect.Parameter:
    shown: dict[str, Any] = {"metavar": option.metavar, "help": option.help, "show_default": False}
    if option is SOURCES:
        info = typer.Argument(**shown)
    elif option.kind is Kind.SWITCH:
        # In one panel with the others, the column of --no- flags would cut names short on 80 columns.
        info = typer.Option(f"--{option.key}/--no-{option.key}", rich_help_panel=f"{panel} switches", **shown)
    else:
        info = typer.Option(f"--{option.key}", rich_help_panel=panel, **shown)
    # A path stays text here, so that a missing or unreadable one gets our message and not a usage error.
    parsed: Any = {Kind.SWITCH: bool, Kind.LIST: list[str], Kind.PER_FIELD: list[str]}.get(option.kind, str)
    annotation = Annotated[parsed | None, info]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def from_flags(flags: Values) -> Values:
    values = {}
    for option in ALL:
        value = flags.get(option.name)
        if value == "":  # most likely a shell variable that was never set
            raise InputError(f"--{option.key} is empty. Give it a value, or leave it out.")
        if value and option.kind is Kind.PER_FIELD:
            value = [each for each in value if "=" not in each][-1:] + [each for each in value if "=" in each]
        if value not in (None, []):
            values[option.name] = _path(value) if option.kind is Kind.PATH else value
    return values


def from_variables() -> Values:
    return {option.name: value for option in ALL if (value := variable(option)) is not None}


def variable(option: Option) -> Any:
    """An empty variable counts as unset, as Compose files and Kubernetes manifests expect."""
    text = os.environ.get(option.variable, "")
    if not text.strip():
        return None
    match option.kind:
        case Kind.PATH:
            return _path(text)
        case Kind.SWITCH:
            if (truth := _TRUTHS.get(text.strip().lower())) is None:
                raise InputError(f"{option.variable} is {text!r}. Set it to true or false.")
            return truth
        case Kind.PER_FIELD if "=" not in text:  # one value, which may hold spaces
            return [text]
        case Kind.LIST | Kind.PER_FIELD:
            try:
                return shlex.split(text)
            except ValueError as error:
                raise InputError(
                    f"{option.variable} is split into words as by a shell, which fails: {error}."
                ) from None
    return text


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the ~ of --cache-dir=~/cache alone
