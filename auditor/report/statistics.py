"""The report's section on a federation's statistics."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedledger.config.tables import STATISTICS
from fedledger.contracts.verified_store import VerifiedStore

if TYPE_CHECKING:
    from fedledger.tables.summary import ColumnSummary, TableSummary

_MOST_BARS = 25
_MOST_CORRELATED = 30


@dataclass(frozen=True)
class Bar:
    """One range or category: its rows, and its length as a percentage of the longest."""

    label: str
    count: int
    length: int


@dataclass(frozen=True)
class StatisticsSection:
    """The summary, each column's bars, and the columns whose correlations are drawn."""

    summary: "TableSummary"
    bars: list[list[Bar]]
    correlated: list[str]


def statistics_section(verified_store: VerifiedStore | None) -> StatisticsSection | None:
    """Returns the section, if the federation has computed statistics and the caller may read them."""
    if verified_store is None or verified_store.agreement.terms.algorithm != STATISTICS:
        return None
    from fedledger.tables.messages import document_in
    from fedledger.tables.rows.method import DESCRIPTION
    from fedledger.tables.summary import TableSummary

    model = verified_store.model(verified_store.ledger.tip)
    if DESCRIPTION not in model:
        return None
    summary = document_in(model, DESCRIPTION, TableSummary)
    return StatisticsSection(summary, list(map(_bars, summary.columns)), list(summary.correlations)[:_MOST_CORRELATED])


def _bars(column: "ColumnSummary") -> list[Bar]:
    if column.categories is not None:
        counted = list(zip(column.categories, column.counts, strict=True))[:_MOST_BARS]
        rest = column.other + sum(column.counts[_MOST_BARS:])
        if rest:
            counted.append(("(others)", rest))
    elif column.edges:
        labels = [f"under {column.edges[0]:,.10g}", *(f"from {edge:,.10g}" for edge in column.edges)]
        counted = list(zip(labels, column.counts, strict=True))
    else:
        return []
    longest = max([1, *(count for _, count in counted)])
    return [Bar(label, count, round(100 * count / longest)) for label, count in counted]
