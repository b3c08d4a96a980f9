"""Writes the trainer code that `inspect` shows. It must run as pasted, whatever the fields are called."""

import keyword
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from batchwell.protocol.schema import AnySpec, FieldSpec, Kind, Schema, VaryingSpec

_MOST_UNPACKED = 4
_MOST_LISTED = 8
_BATCH_SIZE = 64
_CROP = 224
_CONTEXT = 256
_FEWEST_TOKENS = 10_000
_TAKEN = {"torch", "bw", "data", "fields", "print", "len", "str"}
_SPLIT = "(train|tr|val|valid|va|test|te)?"
_LABEL_WORD = re.compile(rf"{_SPLIT}(y|gnd|labels?|targets?|class|masks?|seg\w*){_SPLIT}", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # of y_train, YTrain or trainLabels


def is_label(field: AnySpec) -> bool:
    """Whether its values name something, so that they must not be scaled."""
    return field.classes is not None or any(map(_LABEL_WORD.fullmatch, _WORD.findall(field.name)))


class _Leaf(NamedTuple):
    """One entry of the trainer's template."""

    key: str
    code: str
    is_list: bool = False


def trainer_snippet(name: str, schema: Schema, address: str | None = None, parts: int = 1) -> str:
    if parts > 1:
        connection = (
            f"data = bw.connect(name={_literal(name)})  # $BATCHWELL_ADDRESS lists all {parts:,} parts' servers"
        )
    elif address:
        connection = f"data = bw.connect({_literal(address)}, {_literal(name)})"
    else:
        connection = f"data = bw.connect(name={_literal(name)})  # at $BATCHWELL_ADDRESS, or localhost:50051"
    if _is_token_stream(schema):
        loop = _window_loop(schema.fields[0])
    else:
        loop = _unpacking_loop(schema) if len(schema.all_fields) <= _MOST_UNPACKED else _dictionary_loop(schema)
    imports = ["import batchwell as bw"]
    if any(", torch." in line for line in loop):
        imports.append("import torch")
    return "\n".join([*imports, "", connection, *loop])


def _is_token_stream(schema: Schema) -> bool:
    """One long column of integers in a type that tokenizers use, and nothing else."""
    field, *others = schema.all_fields.values()
    is_tokens = field.dtype.name in ("uint16", "uint32", "int32") and not (field.shape or is_label(field))
    return is_tokens and not others and schema.rows >= _FEWEST_TOKENS


def _window_loop(field: FieldSpec) -> list[str]:
    return [
        f"windows = data.windows({_CONTEXT + 1}, stride={_CONTEXT})  # of consecutive tokens",
        f"for tokens in windows.batches({_BATCH_SIZE}, bw.Field({_literal(field.name)}, torch.int64)):",
        "    inputs, targets = tokens[:, :-1], tokens[:, 1:]",
        "    print(inputs.shape, targets.shape)",
    ]


def _unpacking_loop(schema: Schema) -> list[str]:
    fields = _inputs_first(schema)
    leaves = _leaves(fields)
    codes, variables = [leaf.code for leaf in leaves], _variables([leaf.key for leaf in leaves])
    shown = [f"len({each})" if leaf.is_list else f"{each}.shape" for leaf, each in zip(leaves, variables, strict=True)]
    return [
        f"fields = {codes[0]}" if len(codes) == 1 else f"fields = ({', '.join(codes)})",
        f"for {', '.join(variables)} in {_batches(fields, range(len(fields)))}:",
        f"    print({', '.join(shown)})",
    ]


def _dictionary_loop(schema: Schema) -> list[str]:
    fields = _inputs_first(schema)
    # The last column of a table is most often its label.
    last = schema.fields[-1] if schema.fields else None
    by_interest = sorted(fields, key=lambda field: (not field.shape, not is_label(field), field is not last))
    shown = [field for field in fields if field in by_interest[:_MOST_LISTED]]
    unshown, leaves = len(fields) - len(shown), _leaves(shown)
    size = "len(values)" if any(leaf.is_list for leaf in leaves) else "values.shape"
    return [
        "fields = {" + (f"  # and {unshown:,} more, which data.fields lists" if unshown else ""),
        *(f"    {_literal(leaf.key)}: {leaf.code}," for leaf in leaves),
        "}",
        f"for batch in {_batches(shown, [field.name for field in shown])}:",
        f"    print({{name: {size} for name, values in batch.items()}})",
    ]


def _inputs_first(schema: Schema) -> list[AnySpec]:
    """What varies in size is seldom the label."""
    return [*schema.varying, *schema.fields]


def _batches(fields: Sequence[AnySpec], places: Sequence[int | str]) -> str:
    """`places` says where each field lies in a batch of cropped photos."""
    planes = tuple(place for place, field in zip(places, fields, strict=True) if field.shape.count(None) == 2)
    on = f", on={planes}" if len(planes) > 1 else ""
    transform = f", transform=bw.augment.ResizedCrop({_CROP}{on})" if _are_cropped(fields) else ""
    return f"data.batches({_BATCH_SIZE}, fields{transform})"


def _are_cropped(fields: Sequence[AnySpec]) -> bool:
    """Whether photos of many sizes are made one size. Not beside boxes, say, which would then be wrong."""
    arrays = [
        field for field in fields if field.shape and not (isinstance(field, VaryingSpec) and field.kind is Kind.TEXT)
    ]
    photos = [field for field in arrays if isinstance(field, VaryingSpec) and field.is_image]
    return len(photos) == 1 and all(field is photos[0] or _is_mask_of(field, photos[0]) for field in arrays)


def _is_mask_of(field: AnySpec, photo: VaryingSpec) -> bool:
    is_plane = isinstance(field, VaryingSpec) and field.shape == (None, None) and field.spreads == photo.spreads
    return is_plane and field.dtype.is_integer


def _leaves(fields: Sequence[AnySpec]) -> list[_Leaf]:
    leaves, keys = [], {field.name for field in fields}
    for field in fields:
        name = _literal(field.name)
        if isinstance(field, FieldSpec):
            leaves.append(_Leaf(field.name, _fixed_leaf(field)))
        elif field.kind is Kind.TEXT:
            leaves.append(_Leaf(field.name, f"bw.Field({name}, str)", is_list=True))
        elif _are_cropped(fields):
            leaves.append(_Leaf(field.name, name if field.is_image else _as_int64(field)))
        elif len(field.varying_axes) > 1:
            leaves.append(_Leaf(field.name, f'bw.Field({name}, layout="list")', is_list=True))
        else:
            key = f"{field.name}_mask"
            while key in keys:
                key += "_"
            are_ids = field.shape == (None,) and not field.sample_rate
            leaves += [_Leaf(field.name, _as_int64(field) if are_ids else name), _Leaf(key, f"bw.Mask({name})")]
    return leaves


def _as_int64(field: AnySpec) -> str:
    is_narrow = field.dtype.is_integer and field.delivered.name != "int64"
    return f"bw.Field({_literal(field.name)}, torch.int64)" if is_narrow else _literal(field.name)


def _fixed_leaf(field: FieldSpec) -> str:
    """The field as a model wants it: pixels as floats with channels first, and labels as int64."""
    name, shape = _literal(field.name), field.shape
    if field.is_image:
        return name
    if is_label(field):
        return _as_int64(field)
    if field.dtype.name == "uint8" and len(shape) in (2, 3):
        if len(shape) == 2:
            layout = f" shape={(1, *shape)},"
        else:
            layout = " permute=(2, 0, 1)," if has_channels_last(shape) else ""
        return f"bw.Field({name}, torch.float32,{layout} scale=1 / 255)"
    return name


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a three-axis sample looks like H×W×C: channels are the shorter end, or three or four long."""
    return shape[2] < shape[0] or (shape[2] in (3, 4) and shape[0] not in (1, 3))


def _variables(names: list[str]) -> list[str]:
    variables: list[str] = []
    for name in names:
        letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        stem = re.sub(r"\W+", "_", letters).strip("_")
        if stem in _TAKEN or keyword.iskeyword(stem) or not stem.isidentifier():
            stem = "x" if stem in ("", "data") else f"x_{stem}"
        variable, number = stem, 1
        while variable in variables:
            number += 1
            variable = f"{stem}{number}"
        variables.append(variable)
    return variables


def _literal(text: str) -> str:
    quoted = repr(text)  # which also escapes control characters
    return quoted if '"' in text or "'" in text else f'"{quoted[1:-1]}"'
