"""The result of a federation's statistics."""

from typing import Literal

from fedledger.protocol.document import Document

QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)


class ColumnSummary(Document):
    """One column. A figure that too few rows stand behind is None, or is left out.

    A number's `counts` are of the ranges that `edges` divide: under the first, from each to under the next, and from
    the last on. A text's are of its `categories`, and `other` counts the rest. The variance is the sample variance.
    """

    name: str
    count: int
    missing: int
    mean: float | None = None
    variance: float | None = None
    quantiles: dict[str, float] = {}
    edges: list[float] = []
    categories: list[str] | None = None
    counts: list[int] = []
    other: int = 0


class TableSummary(Document):
    """`correlations` are Pearson's, over the rows that have both values. If `noisy`, every figure carries noise."""

    format: Literal[1] = 1
    rows: int
    min_count: int
    noisy: bool = False
    columns: list[ColumnSummary]
    correlations: dict[str, dict[str, float | None]] = {}


def joined_ranges(edges: list[float], counts: list[int], floor: int) -> tuple[list[float], list[int]]:
    """Joins each range that has rows, but fewer than the floor, to the next ones.

    Leaving its count out would not hide it, since it follows from the total.
    """
    kept_edges: list[float] = []
    kept_counts = [counts[0]]
    for edge, count in zip(edges, counts[1:], strict=True):
        if 0 < kept_counts[-1] < floor:
            kept_counts[-1] += count
        else:
            kept_edges.append(edge)
            kept_counts.append(count)
    while kept_edges and 0 < kept_counts[-1] < floor:
        kept_edges.pop()
        last = kept_counts.pop()
        kept_counts[-1] += last
    return kept_edges, kept_counts


def text_summary(name: str, count: int, missing: int, counts: dict[str, int], floor: int) -> ColumnSummary:
    """Lists the categories from the most frequent down, as far as each, and the rest together, reach the floor."""
    shown = sorted((pair for pair in counts.items() if pair[1] >= floor), key=lambda pair: -pair[1])
    other = max(0, count - sum(rows for _, rows in shown))
    if shown and 0 < other < floor:
        other += shown.pop()[1]
    categories, listed = [text for text, _ in shown], [rows for _, rows in shown]
    return ColumnSummary(name=name, count=count, missing=missing, categories=categories, counts=listed, other=other)
