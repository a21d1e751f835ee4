"""Rows as a table, JSON or CSV. Whatever users wrote stays text in each."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fedledger.errors import BadInput
from fedledger.reporting.rows import Row, counted, csv_text, ether, one_line
from fedledger.scripts.console import say

if TYPE_CHECKING:
    from fedledger.auditor.verdict import Verdict

_ETHER = ("stake", "slashed", "escrow", "withdrawn")
_LISTED = 8


def show(answer: Row | list[Row], as_json: bool, as_csv: bool, columns: Sequence[str] = ()) -> None:
    """Prints a query's answer. `columns` are those that a table of several rows has room for."""
    if as_json and as_csv:
        raise BadInput("--json and --csv exclude each other; give one")
    if as_json:
        print(json.dumps(answer, indent=2))
    elif as_csv:
        print(csv_text(answer if isinstance(answer, list) else [answer], columns), end="")
    elif isinstance(answer, list):
        table(answer, columns)
    else:
        _outline(answer, "")


def tell_verdict(verdict: "Verdict") -> None:
    """Prints an audit's result."""
    from fedledger.auditor.faults import fault_in_words

    if verdict.fault:
        cause, extent = fault_in_words(verdict)
        say(f"FAILED at {verdict.fault.model_copy(update={'cause': cause})}")
        say(extent)
        return
    say(f"{'Verified' if verdict.verified else 'Partly checked'}: {counted(verdict.rounds, 'round')}")
    say(f"Passed: {', '.join(verdict.passed)}")
    if verdict.overturned:
        say(f"Overturned, and no part of the model: rounds {', '.join(map(str, verdict.overturned))}")
    for name, reason in verdict.skipped.items():
        say(f"Skipped {name}: {reason}")
    given = "holds the head that you gave" if verdict.head_given else "was given no earlier head to hold it to (--head)"
    say(f"The chain ends at {verdict.head}, and {given}")


def table(rows: list[Row], columns: Sequence[str]) -> None:
    """Prints rows in aligned columns, less any column that is empty throughout."""
    from rich.cells import cell_len

    shown = [name for name in columns if not rows or any(row[name] is not None for row in rows)]
    lines = [shown, *([_words(name, row[name], _LISTED) for name in shown] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True)).rstrip())


def _outline(row: Row, indent: str) -> None:
    for name, value in row.items():
        if isinstance(value, dict) and value and name != "metrics":
            say(f"{indent}{name}:")
            _outline(value, indent + "  ")
        elif isinstance(value, list) and value and not isinstance(value[0], int):
            say(f"{indent}{name}:")
            for item in value:
                say(f"{indent}  {_words(name, item)}")
        else:
            say(f"{indent}{name}: {_words(name, value)}")


def _words(name: str, value: Any, most: int | None = None) -> str:
    if name in _ETHER:
        return ether(value)
    if value is None or value in ([], {}):
        return "-"
    if isinstance(value, dict):
        return ", ".join(f"{key} {_words(key, item)}" for key, item in value.items())
    if isinstance(value, list):
        if most and len(value) > most:
            return f"{len(value)} in all"
        return ("; " if isinstance(value[0], dict) else " ").join(_words("", item) for item in value)
    return f"{value:.4g}" if isinstance(value, float) else one_line(str(value))
