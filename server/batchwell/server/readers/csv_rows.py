"""A stretch of a text table as columns of cells, without the rows that are not data."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from batchwell.protocol.errors import InputError
from batchwell.server.readers.csv_layout import SPACES, Layout, split_rows

_TOTAL = re.compile(r"^[^\w\n]*(?:grand )?(?:totals?|sum|summe|gesamt|average)\b[^\w\n]*[,;|\t]", re.I | re.M)


@dataclass
class Cells:
    columns: list[pa.Array]  # of strings, with null for an empty one
    empty_rows: int  # that had their separators, so that they may have been samples with every value missing
    warnings: list[str]

    def __len__(self) -> int:
        return len(self.columns[0])


def parse(path: Path, layout: Layout, first_line: int, text: str, *, is_last: bool) -> Cells:
    separator, width, original = layout.separator, len(layout.names), text
    if separator == SPACES:
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    if text.count('"') % 2:
        _check_quotes(path, separator, first_line, text)
    # In a single column, "" is how a missing value is written.
    filler = " \t\xa0" + (separator + '"' if width > 1 else "")
    text, empty_rows = re.subn(f"\n[{re.escape(filler)}]+(?=\n)", "", "\n" + text)
    warnings = []
    if layout.header_line and f"\n{layout.header_line}\n" in text and width > 1:
        text = re.sub(f"\n{re.escape(layout.header_line)}(?=\n)", "", text)
        warnings.append("The header is repeated further down, as where files were joined. It is skipped there.")
    if is_last:
        above, _, last = text.rstrip("\n").rpartition("\n")
        if _TOTAL.match(last) and above and not _TOTAL.search(above):
            text = above + "\n"
            warnings.append(f"The last row is left out, since it looks like a total: {last[:60]!r}.")

    keys = [str(index) for index in range(width)]
    content = text.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "skip" if _is_comment(row.text) else "error",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        _check_widths(path, layout, first_line, original)
        raise
    return Cells([column.combine_chunks() for column in table.columns], empty_rows, warnings)


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("# ", "##", "```")) or line.strip() == "#"


def _check_quotes(path: Path, separator: str, first_line: int, text: str) -> None:
    """A quote inside a cell is harmless, but one that opens a cell and never closes swallows the rows below."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, strict=True), 0
    try:
        for _ in reader:
            line = reader.line_num
    except csv.Error:
        raise InputError(
            f"{path}, line {first_line + line:,}: a quote opens a cell and is not closed at its end. "
            'Close it, and write a quote inside a cell as "".'
        ) from None


def _check_widths(path: Path, layout: Layout, first_line: int, text: str) -> None:
    for row in split_rows(text, layout.separator):
        if len(row.cells) != len(layout.names) and not row.is_comment:
            is_long = len(row.cells) > len(layout.names)
            advice = "Put quotes around cells that hold the separator" if is_long else "The file may be cut short"
            raise InputError(
                f"{path}, line {first_line + row.line - 1:,}: expected {len(layout.names):,} cells but found "
                f"{len(row.cells):,}, in {layout.separator.join(row.cells)[:60]!r}. {advice}; "
                "if the line is no data, delete it."
            )
