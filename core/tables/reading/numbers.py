"""Tells columns of numbers from columns of text, and reads numbers with either decimal mark."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedledger.protocol.layout import Array
from fedledger.tables.reading.csv_file import CsvFile

# Trees compare float32 values, and keep that type's largest for a split that sends every number one way.
LARGEST = 1e38
_GROUPING = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_OTHER_MARK = {".": ",", ",": "."}
_SIGN = r"[-+\x{2212}]?"
_EXPONENT = r"([eE][-+]?\d+)?"
_PATTERNS = {
    mark: rf"^{_SIGN}((\d+|[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}$"
    for mark, other in _OTHER_MARK.items()
}
# A number with a currency, a percent sign or an accountant's brackets counts too, so that it is refused and not
# taken for a category.
_LIKE_A_NUMBER = rf"^[-+(\p{{Sc}}\x{{2212}} ']*[.,]?\d[\d.,{_GROUPING}]*{_EXPONENT}[-)%\p{{Sc}} ]*$"


def holds_numbers(file: CsvFile, column: str) -> bool | None:
    """Whether most of a column's filled cells look like numbers, or None if it has none."""
    cells = file.cells[column]
    filled = len(cells) - cells.null_count
    if not filled:
        return None
    if _plain_numbers(cells) is not None:
        return True
    return bool(2 * pc.match_substring_regex(cells, _LIKE_A_NUMBER).true_count > filled)


def numbers_of(file: CsvFile, column: str) -> Array:
    """Returns a column as float64, with NaN for a missing value. Raises `BadInput` for a cell that is no number."""
    cells = file.cells[column]
    values = _plain_numbers(cells) if file.delimiter == "," else None
    if values is None:
        mark = _decimal_mark(file, column)
        bare = pc.replace_substring_regex(cells, f"[{_OTHER_MARK[mark]}{_GROUPING}]", "")
        values = pc.replace_substring(pc.replace_substring(bare, ",", "."), "\N{MINUS SIGN}", "-").cast(pa.float64())
    # Adding zero turns a negative zero into the usual one.
    numbers: Array = values.to_numpy(zero_copy_only=False) + 0.0
    too_large = np.flatnonzero(np.abs(numbers) >= LARGEST)
    if len(too_large):
        raise file.refusal(column, too_large[0], f"is not under {LARGEST:g} in size; correct it, or empty the cell")
    return numbers


def _plain_numbers(cells: pa.Array) -> pa.Array | None:
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _fitting_marks(cells: pa.Array) -> list[str]:
    distinct = cells.unique()
    return [mark for mark, pattern in _PATTERNS.items() if not pc.match_substring_regex(distinct, pattern).false_count]


def _decimal_mark(file: CsvFile, column: str) -> str:
    """Returns the mark with which all of a column's cells are numbers. If both fit, the rest of the file decides."""
    cells = file.cells[column]
    marks = _fitting_marks(cells)
    if not marks:
        fits = max((pc.match_substring_regex(cells, pattern) for pattern in _PATTERNS.values()), key=_true_count)
        raise file.refusal(
            column,
            pc.index(fits, False).as_py(),
            "is not a plain number, and this is a column of numbers; correct the cell, or list the column under "
            "categories or ignore in [table]",
        )
    marked = pc.match_substring_regex(cells, "[.,]")
    if len(marks) == 1 or not marked.true_count:
        return marks[0]
    elsewhere = {fitting[0] for fitting in map(_fitting_marks, file.cells.values()) if len(fitting) == 1}
    if len(elsewhere) == 1:
        return elsewhere.pop()
    if file.delimiter == "," or (file.delimiter != ";" and not pc.match_substring(cells, ",").true_count):
        return "."
    raise file.refusal(
        column,
        pc.index(marked, True).as_py(),
        "may have a decimal mark or a thousands separator; save the file with commas between the cells, a decimal "
        "point and no thousands separators",
    )


def _true_count(flags: pa.Array) -> int:
    return int(flags.true_count)
