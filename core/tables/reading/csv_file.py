"""Reads a CSV file into columns of text."""

import csv
import io
import logging
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedledger.errors import BadInput
from fedledger.protocol.layout import Array

log = logging.getLogger(__name__)

MAX_COLUMNS = 2_000
_DELIMITERS = ",;\t|"
# The first that fits is taken, since almost any bytes are valid cp1252.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_MISSING = [
    "",
    "?",
    "-",
    "--",
    ".",
    "\N{EN DASH}",
    "\N{EM DASH}",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "nan",
    "null",
    "<na>",
    "\\n",
]
_TOTAL = r"^((grand )?totals?|sum|summe|gesamt):?$"
_SAMPLE_CHARACTERS = 2**20
_SAMPLE_ROWS = 200


def folded(name: str) -> str:
    """Returns the form in which names are compared: without regard to letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


@dataclass(frozen=True)
class CsvFile:
    """A file's cells as trimmed text, with null for a missing value. `where` names the file in messages."""

    where: str
    delimiter: str
    # Both by folded name, in the file's order.
    names: dict[str, str]
    cells: dict[str, pa.Array]
    # Each row's number as a spreadsheet shows it.
    row_numbers: Array

    def refusal(self, column: str, row: int, problem: str) -> BadInput:
        """Returns the error for one cell, which it quotes."""
        text = self.cells[column][row].as_py() or ""
        place = f"row {self.row_numbers[row]}, column {self.names[column]!r}"
        return BadInput(f"{self.where}, {place}: {text[:60]!r} {problem}")


def read_csv(path: Path, owner: str) -> CsvFile:
    """Reads a file with any usual delimiter. Titles above the header, empty rows and unnamed columns are dropped."""
    where = f"{owner} ({path})"
    text = _text_of(path, where)
    delimiter, header, header_number, start = _find_header(text[:_SAMPLE_CHARACTERS], where)
    names = _names_in(header, where)
    columns = _columns_of(text[start:].encode(), delimiter, len(header), header_number, where)
    cells = {folded(name): column for name, column in zip(header, columns, strict=True) if name}
    filled = reduce(pc.or_, (column.is_valid() for column in cells.values()))
    total = _total_row(columns[0], filled)
    if total is not None:
        log.warning("%s: row %d is taken for a total, and is left out", where, header_number + total + 1)
        filled = pc.and_(filled, np.arange(len(filled)) != total)
    row_numbers = np.flatnonzero(filled.to_numpy(zero_copy_only=False)) + header_number + 1
    if not len(row_numbers):
        raise BadInput(f"{where} has no rows below its header")
    if len(row_numbers) < len(filled):
        cells = {name: column.filter(filled) for name, column in cells.items()}
    return CsvFile(where, delimiter, names, cells, row_numbers)


def _total_row(first_column: pa.Array, filled: pa.Array) -> int | None:
    """Returns the last row with values, if it alone starts with a word such as Total."""
    totals = pc.indices_nonzero(pc.match_substring_regex(first_column, _TOTAL, ignore_case=True)).to_pylist()
    return int(totals[0]) if len(totals) == 1 and not filled[totals[0] + 1 :].true_count else None


def _text_of(path: Path, where: str) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {where}: {error.strerror}") from None
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    text = str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default="\0"))
    if "\0" in text:
        raise BadInput(f"{where} is not a text file; save the table as CSV, with the encoding UTF-8")
    return text.removeprefix("\ufeff").rstrip("\x1a")


def _find_header(sample: str, where: str) -> tuple[str, list[str], int, int]:
    """Returns the delimiter, the header's cells, its row number, and where the next row starts.

    The delimiter is the one that gives the most rows of one width. The header is the first row to fill most of it.
    """
    parsed = {delimiter: _first_rows(sample, delimiter, where) for delimiter in _DELIMITERS}

    def usual_width(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(cells) for cells, _ in parsed[delimiter] if len(cells) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 1))

    delimiter = max(_DELIMITERS, key=usual_width)
    width = usual_width(delimiter)[1]
    for number, (cells, end) in enumerate(parsed[delimiter], 1):
        is_comment = len(cells) != width and cells[:1] and cells[0].startswith("#")
        if 2 * sum(map(bool, cells)) > width and not is_comment:
            return delimiter, cells, number, end
    raise BadInput(f"{where} has no header; its first row must name the columns")


def _first_rows(sample: str, delimiter: str, where: str) -> list[tuple[list[str], int]]:
    stream = io.StringIO(sample, newline="")
    rows = csv.reader(iter(stream.readline, ""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [([cell.strip() for cell in cells], stream.tell()) for cells in islice(rows, _SAMPLE_ROWS)]
    except csv.Error as error:
        raise BadInput(f"{where} is not CSV ({error}); look for a quote that is never closed") from None


def _names_in(header: list[str], where: str) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in filter(None, header):
        if folded(name) in names:
            raise BadInput(f"{where} has two columns named {name!r}; its first row must give each its own name")
        names[folded(name)] = " ".join(name.split())
    if len(names) > MAX_COLUMNS:
        raise BadInput(f"{where} has {len(names)} columns, and a table may have {MAX_COLUMNS}")
    if all(re.fullmatch(r"[-+.,\d]+", name) for name in names):
        raise BadInput(f"{where} starts with a row of numbers; its first row must name the columns")
    return names


def _columns_of(body: bytes, delimiter: str, width: int, header_number: int, where: str) -> list[pa.Array]:
    ragged = []

    def on_ragged_row(row: pa.csv.InvalidRow) -> str:
        if not row.text.strip(delimiter + " \t"):
            return "skip"
        ragged.append(row)
        return "error"

    names = [str(position) for position in range(width)]
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(body or b"\n"),
            pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            pa.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged_row,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise BadInput(f"{where} is not CSV: {error}") from None
        raise BadInput(
            f"{where}, row {header_number + ragged[0].number}: it has {ragged[0].actual_columns} cells, and the header "
            f"has {width}; remove any note or total, and put quotes around a cell that holds {delimiter!r}"
        ) from None
    return [_cleaned(column.combine_chunks()) for column in table.columns]


def _cleaned(column: pa.Array) -> pa.Array:
    # A space after the delimiter keeps the parser from taking a cell's quotes off.
    trimmed = pc.utf8_trim(pc.utf8_trim_whitespace(column), '"')
    return pc.if_else(pc.is_in(pc.ascii_lower(trimmed), pa.array(_MISSING)), None, trimmed)
