"""Rows of results as text. Whatever users wrote stays text, in a terminal and in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]

# Control characters other than a line break or tab, and those that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text with its control characters written as escapes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Printable text with no line break or tab."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def ether(wei: int) -> str:
    """An amount in words."""
    return f"{wei / 10**18:g} ether"


def counted(count: int, noun: str) -> str:
    """A number with its noun, as in `1 round` or `3 rounds`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def csv_text(rows: list[Row], columns_if_empty: Sequence[str] = ()) -> str:
    """Rows as CSV, with a header."""
    text = io.StringIO()
    lines = [list(rows[0] if rows else columns_if_empty), *(map(_cell, row.values()) for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    if isinstance(value, str):
        # A spreadsheet would run these as a formula.
        is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{one_line(value)}" if is_formula else one_line(value)
    return value
