"""Statistics with differential privacy for each record: one release, to which each site adds all of its own noise.

Only the columns in `table.bounds` are read. A record adds one unit to a count of each column, and for a number at most
one unit to a sum and one to a sum of squares. That bounds its L2 norm, and the discrete Gaussian (Canonne, Kamath and
Steinke 2020) then has the Rényi divergence of the continuous one. Everything else is post-processing.
"""

import math
from collections.abc import Mapping

import numpy as np

from fedledger.config.schema import Terms
from fedledger.config.tables import TableSettings
from fedledger.crypto.seeds import derive
from fedledger.privacy.accounting import LocalDpBudget
from fedledger.privacy.discrete_gaussian import discrete_gaussian
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.messages import document_array
from fedledger.tables.pooling import Answer, PooledSum
from fedledger.tables.reading.table import Column, ColumnType, Table, TableSchema, TextColumn, present
from fedledger.tables.rows.method import DESCRIPTION
from fedledger.tables.rows.statistics import StatisticsOverRows
from fedledger.tables.summary import QUANTILES, ColumnSummary, TableSummary, joined_ranges, text_summary

UNIT = 256
_RANGES = 20

Bounds = list[float] | list[str]


def bounded_schema(settings: TableSettings) -> TableSchema:
    """Returns the columns that have bounds. They come from the config, so naming them costs no privacy."""
    bounds = sorted(settings.bounds.items())
    return TableSchema(features=[ColumnType(name=name, categorical=isinstance(own[0], str)) for name, own in bounds])


def noise_scale(terms: Terms) -> int:
    """Returns the standard deviation, in 1 / `UNIT` of a row, at which one release spends the whole budget."""
    budget = LocalDpBudget.for_terms(terms)
    assert budget
    units = sum(1 if isinstance(bounds[0], str) else 3 for bounds in terms.table.bounds.values())
    return math.ceil(UNIT * math.sqrt(units * budget.order / (2 * budget.per_turn)))


class PrivateStatisticsOverRows(StatisticsOverRows):
    """Counts, means, variances and histograms. Quantiles are read off the histograms, and there are no correlations."""

    def next_model(self, pooled: PooledSum, model: Weights) -> Weights:
        """Turns the one noisy sum into a summary."""
        columns, floor = sorted(self.terms.table.bounds.items()), self.terms.table.min_count
        sizes = [len(bounds) + 2 if isinstance(bounds[0], str) else _RANGES + 3 for _, bounds in columns]
        pieces = np.split(pooled("noisy-sums", {}, sum(sizes)) / UNIT, np.cumsum(sizes)[:-1])
        summaries = [
            _text(name, list(map(str, bounds)), piece, floor)
            if isinstance(bounds[0], str)
            else _number(name, float(bounds[0]), float(bounds[1]), piece, floor)
            for (name, bounds), piece in zip(columns, pieces, strict=True)
        ]
        rows = sum(column.count + column.missing for column in summaries) // len(summaries)
        summary = TableSummary(rows=rows, min_count=floor, noisy=True, columns=summaries)
        return model | {DESCRIPTION: document_array(summary)}

    def answers(self, table: Table, model: Weights, secret: bytes) -> Mapping[str, Answer]:
        """Answers one question, which has no arguments. Asked again in the round, it adds the same noise."""

        def noisy_sums(request: Weights) -> Array:
            bounds = [own for _, own in sorted(self.terms.table.bounds.items())]
            sums = np.concatenate(list(map(bounded_sums, table.features, bounds)))
            noisy: Array = sums + discrete_gaussian(derive(secret, "noise"), noise_scale(self.terms), len(sums))
            return noisy

        return {"noisy-sums": noisy_sums}


def bounded_sums(column: Column, bounds: Bounds) -> Array:
    """Returns the missing and the counts by category or range, and for a number its sum and sum of squares."""
    filled = present(column)
    if isinstance(column, TextColumn):
        cells = np.where(filled, column.coded_as(list(map(str, bounds))) + 2, 0)
        return UNIT * np.bincount(cells, minlength=len(bounds) + 2)
    low, high = map(float, bounds)
    values = column[filled].clip(low, high)
    counts = np.bincount(_edges(low, high)[1:-1].searchsorted(values, "right"), minlength=_RANGES)
    centred = (2 * (values - low) / (high - low) - 1).clip(-1, 1)
    moments = [np.rint(UNIT * term).sum() for term in (centred, 2 * centred * centred - 1)]
    return np.array([UNIT * np.count_nonzero(~filled), *(UNIT * counts), *moments], np.int64)


def _edges(low: float, high: float) -> Array:
    return low + (high - low) * np.arange(_RANGES + 1) / _RANGES


def _whole(count: float) -> int:
    return max(0, round(count))


def _text(name: str, categories: list[str], sums: Array, floor: int) -> ColumnSummary:
    counts = dict(zip(categories, map(_whole, sums[2:].tolist()), strict=True))
    return text_summary(name, _whole(math.fsum(sums[1:])), _whole(sums[0]), counts, floor)


def _number(name: str, low: float, high: float, sums: Array, floor: int) -> ColumnSummary:
    count, missing, counts = _whole(math.fsum(sums[1:-2])), _whole(sums[0]), list(map(_whole, sums[1:-2].tolist()))
    if count < floor or not any(counts):
        return ColumnSummary(name=name, count=count, missing=missing)
    mean, square = (sums[-2:] / count).clip(-1, 1).tolist()
    half, bounds, below = (high - low) / 2, _edges(low, high).tolist(), np.cumsum([0, *counts])
    quantiles = {}
    for share in QUANTILES:
        rank = share * int(below[-1])
        holder = int(below.searchsorted(rank)) - 1
        quantiles[str(share)] = bounds[holder] + 2 * half / _RANGES * (rank - int(below[holder])) / counts[holder]
    edges, counts = joined_ranges(bounds[1:-1], counts, floor)
    return ColumnSummary(
        name=name,
        count=count,
        missing=missing,
        mean=low + half * (1 + mean),
        variance=half * half * max(0.0, (square + 1) / 2 - mean * mean),
        quantiles=quantiles,
        edges=edges,
        counts=counts,
    )
