"""Telling the train, validation and test arrays of one file, and their labels."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from batchwell.server.inputs.layout import FIRST, LAST, end_that_varies, sample_shape
from batchwell.server.readers.interface import Array

# The short ones occur in other words too, but one counts only where swapping it gives another array's name.
_SPLIT_WORDS = (
    ("training", "train", "trn", "tr"),
    ("validation", "validate", "valid", "val", "va", "dev", "cv"),
    ("testing", "test", "tst", "te", "ts", "eval"),
)
_TRAIN = 0
_PLAIN_WORDS = ("validation", "valid", "val", "testing", "test")  # beside `Xtest`, a bare `X` is the train set
_SPLIT = "(train|tr|val|valid|va|test|te)?"
_LABEL_WORD = re.compile(rf"{_SPLIT}(y|gnd|labels?|targets?|class|masks?|seg\w*){_SPLIT}", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # of y_train, YTrain or trainLabels


def is_label_name(name: str) -> bool:
    return any(map(_LABEL_WORD.fullmatch, _WORD.findall(name)))


def counterparts(names: Iterable[str]) -> list[dict[str, int]]:
    """Sets of names that differ only in their split, as `XTrain` and `XTest` do. Each has its split's number."""
    by_rest: dict[str, dict[str, int]] = defaultdict(dict)
    for name in names:
        letters = re.sub(r"[_\W]", "", name.lower())
        by_rest[letters][name] = _TRAIN
        for split, words in enumerate(_SPLIT_WORDS):
            for word in words:
                before, found, after = letters.partition(word)
                if found:
                    by_rest[f"{before}*{after}"][name] = split
                    if word in _PLAIN_WORDS:
                        by_rest[before + after][name] = split
    return [splits for splits in by_rest.values() if len(set(splits.values())) > 1]


def ends_of_named_splits(arrays: Iterable[Array]) -> dict[str, int]:
    """The sample axis is the end at which train and test differ. In a vote, the features that they share would win."""
    shapes = {array.name: array.shape for array in arrays if _is_matrix(array.shape)}
    ends: dict[str, int] = {}
    for names in counterparts(shapes):
        if (end := end_that_varies({shapes[name] for name in names})) is not None:
            ends |= dict.fromkeys(names, end)
    return ends


def ends_of_labelled_splits(arrays: Mapping[str, Array]) -> dict[str, int]:
    """Likewise without split words: labels match the end at which the arrays differ, and none match the other."""
    shapes = {name: array.shape for name, array in arrays.items()}
    # A row is as likely to be the features' means, and text their names.
    columns = {array.shape[0] for array in arrays.values() if array.shape[1:] == (1,) and not array.classes}
    named = {shapes[name][end] for name in filter(is_label_name, shapes) for end in (FIRST, LAST)}
    alike: dict[tuple[int, tuple[int, ...]], list[str]] = defaultdict(list)
    for name, shape in shapes.items():
        if _is_matrix(shape) and not is_label_name(name):
            for end, other_end in ((FIRST, LAST), (LAST, FIRST)):
                if shape[other_end] not in (columns | named) - {1}:
                    alike[end, sample_shape(shape, end)].append(name)
    ends: dict[str, int] = {}
    for (end, _), names in alike.items():
        lengths = {shapes[name][end] for name in names}
        if len(lengths) > 1 and (lengths <= columns or max(lengths) in named):
            ends |= dict.fromkeys(names, end)
    return ends


def _is_matrix(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) > max(shape, default=1)
