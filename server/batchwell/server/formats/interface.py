"""What a reader is.

A reader is a module with one function, `describe(path: Path, options: ReadOptions) -> Contents`, and a line
in the table in `registry.py`. It reports arrays as the file holds them. Selectors, sample axes, shards, `--dtype`,
`--classes` and `--stack` are applied above it, the same way for every format.

A reader raises `InputError` where it can name a cause and a fix. Whatever else its library raises is
reported as a damaged file, under the file's name.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from batchwell.protocol.dtypes import DTYPES, DType
from batchwell.protocol.errors import InputError
from batchwell.protocol.schema import Kind
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.images.files import ImageFiles

MOST_CLASSES = 65_536  # text with more distinct values is left out
MOST_CLASS_BYTES = 1 << 20  # likewise, since the names travel to every trainer in one message
LONE_ARRAY = "data"  # the name of an array that its file does not name
MISSING_CLASS = "(missing)"  # the last class of text with gaps
OTHER_CLASS = "(other)"  # the last class under --classes-from, for values that the other dataset lacks
UNLABELLED = -1  # a value of an array with `label_names` that belongs to no class


class Unservable(InputError):
    """Why one array is left out, as in "it is empty.". `Array.classes` may raise it."""


@dataclass(frozen=True)
class Varying:
    """How the samples of an array vary in size.

    Its OutputBuffer has one axis, over all its values: each sample in C order, one after another in the file's order.
    The functions are called only for arrays that are served, and may read the file or raise `Unservable`.
    """

    shape: tuple[int | None, ...]  # of one sample, with None for each axis that varies
    # Integers of shape (rows, varying axes), or (rows,) where one axis varies. For text, each string's bytes.
    sizes: Callable[[], NDArray[Any]]
    kind: Kind = Kind.ARRAY
    # For encoded images: each file's length. The buffer then takes uint8, while `shape`, `sizes` and the array's
    # `dtype` describe the decoded picture.
    encoded_bytes: Callable[[], NDArray[Any]] | None = None
    image_mode: str = ""  # what encoded images are decoded to, as --image-mode spells it
    sample_rate: int | None = None  # of audio


@dataclass(frozen=True)
class Array:
    name: str  # "/" separates groups
    shape: tuple[int, ...]  # with the sample axis, wherever that is; only (rows,) if it is `varying`
    dtype: DType
    # For text, enumerations and class folders: the name of each int64 code that `read` writes, in the order
    # to serve (sorted, for text). It is called only for arrays that are served, may read the file, and may
    # stop once it has more than MOST_CLASSES. Shards need not agree: their codes are mapped onto the union.
    classes: Callable[[], Sequence[str]] | None = None
    is_image: bool = False  # decoded pixels: samples × channels × height × width, uint8 or uint16
    takes_image_options: bool = False  # it is decoded from image files, as pixels or not
    marks_missing: bool = False  # NaN, or in int64 NaT, stands for a missing value, so they are counted and reported
    unit: str = ""  # of times, as in "days since 1970"
    unit_attribute: str = ""  # of any values, as an attribute in the file spells it
    type_is_guessed: bool = False  # from the values, so shards that differ are widened to a common type
    # For integers that the file's metadata names, from 0 up. It may read the file, and gives no names if they misfit.
    label_names: Callable[[], Sequence[str]] | None = None
    is_free_text: bool = False  # it has `classes`, but is served as those only if the user asks
    why_not_numbers: str = ""  # likewise, for text that was probably meant as numbers
    has_leading_zeros: bool = False  # numbers that were read from text such as 007
    is_list: bool = False  # a table's lists or an archive's arrays, whose lengths may be equal only by luck
    varying: Varying | None = None  # with `classes`, its samples are lists of text and its values their codes
    # For one string a row that has `classes`: the same strings as text, from `text_array`. Planning serves one of the
    # two, and `read` tells which by the key of its buffer.
    text: "Array | None" = None

    @property
    def buffer_dtype(self) -> DType:
        return DTYPES["uint8"] if self.varying and self.varying.kind is Kind.ENCODED_IMAGE else self.dtype


def text_key(name: str) -> str:
    """The name of the `text` of the array `name`."""
    return f"{name}\0text"


def text_array(name: str, rows: int, sizes: Callable[[], NDArray[Any]]) -> Array:
    """One string a row, in UTF-8. `sizes` gives each one's bytes, and raises `Unservable` if one is not valid."""
    return Array(name, (rows,), DTYPES["uint8"], varying=Varying((None,), sizes, Kind.TEXT))


@dataclass(frozen=True)
class Contents:
    """What one file or folder holds. It keeps no file open, since a dataset may have thousands."""

    arrays: Sequence[Array]  # in the file's order
    # Fills the buffers, which are keyed by array name and may be any subset. It may be called more than once.
    read: Callable[[Mapping[str, OutputBuffer]], None]
    left_out: Mapping[str, str] = field(default_factory=dict)  # what cannot be an array -> why
    notes: list[str] = field(default_factory=list)  # for the start-up table; `read` may add more
    warnings: list[str] = field(default_factory=list)  # likewise, for what is probably a mistake
    # Other files whose bytes are read: linked ones, or a folder's images (as text, which is far quicker to make).
    files: tuple[Path | str, ...] = ()
    # The arrays and groups that lie in other files, found or not, and those files' names as this one gives them.
    links: Sequence[tuple[str, str]] = ()
    samples_at_either_end: bool = False  # MATLAB has no convention; elsewhere samples come first
    axes_reversed: bool = False  # the shapes are the reverse of those that h5py shows
    # For a table's columns of single values, served or not: a function that reads the text of every cell as a
    # `pyarrow.Array` of large strings. Leading zeros and words like "NA" are kept, and an empty cell is null.
    cell_text: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    # A table's columns with no value in any row, and their rows. Only other shards can tell their types.
    blank: Mapping[str, int] = field(default_factory=dict)
    # Where each sample is a file: the files' paths below their folder, and the same contents for only some rows.
    names: Sequence[str] = ()
    names_with_skipped: Sequence[str] = ()  # under --skip-bad: the names as they were before it left any out
    names_are_keys: bool = False  # they are an archive's keys, which stand without the name of their shard
    take: "Callable[[Sequence[int]], Contents] | None" = None
    structure: str = ""  # of a map-style dataset's samples, as `Description.structure`
    # Image files inside this file, by name. Planning makes an array of each, since that depends on all shards.
    images: Mapping[str, ImageFiles] = field(default_factory=dict)
