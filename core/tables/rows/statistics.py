"""Descriptive statistics of the pooled rows, from masked sums. They equal those of the pooled table."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
from numba import njit

from fedledger.errors import BadInput
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.column_answers import column_answers
from fedledger.tables.frequent_values import frequent_categories
from fedledger.tables.messages import array_in, document_array, document_in
from fedledger.tables.moments import (
    ColumnMoments,
    category_counts,
    column_moments,
    requested_numbers,
    row_counts,
    spread_of,
)
from fedledger.tables.pooling import Answer, PooledSum
from fedledger.tables.prefix_search import Chooser, KeyRanges, numbers_at, search
from fedledger.tables.reading.table import Column, Table
from fedledger.tables.rows.method import DESCRIPTION, RowMethod, schema_of
from fedledger.tables.summary import QUANTILES, ColumnSummary, TableSummary, joined_ranges, text_summary

MAX_SUMMARISED = 500
_MOST_CATEGORIES = 255
_MOST_EDGES = 24
_PRODUCT_BITS = 31


class StatisticsOverRows(RowMethod):
    """The model is a `TableSummary`."""

    def next_model(self, pooled: PooledSum, model: Weights) -> Weights:
        """Summarises every column. Nothing but its counts is asked of one with fewer values than the floor."""
        columns, floor = schema_of(model).features, self.terms.table.min_count
        if len(columns) > MAX_SUMMARISED:
            raise BadInput(f"statistics take at most {MAX_SUMMARISED} columns; list some under ignore in [table]")
        rows, counts = row_counts(pooled, len(columns))
        floors = {index: floor for index, column in enumerate(columns) if column.categorical}
        categories = frequent_categories(pooled, floors, _MOST_CATEGORIES)
        by_category = category_counts(pooled, categories)
        moments = column_moments(pooled, [i for i, count in enumerate(counts) if i not in floors and count >= floor])
        quantiles = _quantiles(pooled, {index: counts[index] for index in moments}, floor)
        histograms = _histograms(pooled, quantiles)
        summaries = []
        for index, column in enumerate(columns):
            name, count = column.name, counts[index]
            if column.categorical:
                listed = dict(zip(categories[index], by_category[index], strict=True))
                summaries.append(text_summary(name, count, rows - count, listed, floor))
            elif index in moments:
                edges, in_ranges = joined_ranges(*histograms[index], floor)
                summaries.append(
                    ColumnSummary(
                        name=name,
                        count=count,
                        missing=rows - count,
                        mean=moments[index].mean,
                        variance=moments[index].squares / (count - 1) if count > 1 else None,
                        quantiles=quantiles[index],
                        edges=edges,
                        counts=in_ranges,
                    )
                )
            else:
                summaries.append(ColumnSummary(name=name, count=count, missing=rows - count))
        names = [columns[index].name for index in moments]
        matrix = zip(names, _correlations(pooled, moments, floor), strict=True)
        correlations = {name: dict(zip(names, row, strict=True)) for name, row in matrix}
        summary = TableSummary(rows=rows, min_count=floor, columns=summaries, correlations=correlations)
        return model | {DESCRIPTION: document_array(summary)}

    def answers(self, table: Table, model: Weights, secret: bytes) -> Mapping[str, Answer]:
        """Gives facts about single columns and about pairs."""
        return column_answers(table) | {
            "range-counts": partial(_count_ranges, table.columns),
            "pair-counts": partial(_count_pairs, table.columns),
            "pair-sums": partial(_sum_pairs, table.columns),
        }

    def model_file(self, model: Weights) -> bytes:
        """Writes the summary as JSON."""
        return document_in(model, DESCRIPTION, TableSummary).model_dump_json(indent=1).encode()


def _quantiles(pooled: PooledSum, counts: dict[int, int], floor: int) -> dict[int, dict[str, float]]:
    """Interpolates between two ranks, as pandas does. A quantile needs the floor's count of rows on both sides."""
    places = {
        column: {share: share * (count - 1) for share in QUANTILES if floor - 1 <= share * (count - 1) <= count - floor}
        for column, count in counts.items()
    }
    choosers = {
        column: _holding([rank(place) for place in own.values() for rank in (math.floor, math.ceil)])
        for column, own in places.items()
    }
    quantiles: dict[int, dict[str, float]] = {column: {} for column in counts}
    for column, ranges in search(pooled, choosers, 64).items():
        for share, place in places[column].items():
            holders = np.cumsum(ranges.counts).searchsorted([math.floor(place), math.ceil(place)], "right")
            low, high = numbers_at(ranges.starts[holders], 64).tolist()
            quantiles[column][str(share)] = low + (high - low) * (place - math.floor(place))
    return quantiles


def _holding(ranks: list[int]) -> Chooser:
    def choose(ranges: KeyRanges) -> Array:
        return np.isin(np.arange(len(ranges.counts)), np.cumsum(ranges.counts).searchsorted(ranks, "right"))

    return choose


def _histograms(pooled: PooledSum, quantiles: dict[int, dict[str, float]]) -> dict[int, tuple[list[float], list[int]]]:
    if not quantiles:
        return {}
    edges = {column: _round_edges(list(own.values())) for column, own in quantiles.items()}
    padded = [own + [math.inf] * (_MOST_EDGES - len(own)) for own in edges.values()]
    request = {"columns": np.array(list(edges), np.int64), "edges": np.array(padded)}
    counts = pooled("range-counts", request, len(edges) * (_MOST_EDGES + 1)).reshape(len(edges), -1).tolist()
    return {column: (own, row[: len(own) + 1]) for (column, own), row in zip(edges.items(), counts, strict=True)}


def _round_edges(quantiles: list[float]) -> list[float]:
    """Returns evenly spaced round numbers between the outer quantiles. The extremes are single rows' cells."""
    if not quantiles or quantiles[0] == quantiles[-1]:
        return []
    low, high = quantiles[0], quantiles[-1]
    exponent = int(f"{(high - low) / (_MOST_EDGES - 1):e}".partition("e")[2])
    if all(value.is_integer() for value in quantiles):
        exponent = max(exponent, 0)
    digit = next(digit for digit in (1, 2, 5, 10, 20) if float(f"{digit}e{exponent}") * (_MOST_EDGES - 1) >= high - low)
    width = float(f"{digit}e{exponent}")
    multiples = range(math.floor(low / width) + 1, math.floor(high / width) + 1)
    return sorted({float(f"{digit * multiple}e{exponent}") for multiple in multiples})


def _correlations(pooled: PooledSum, moments: dict[int, ColumnMoments], floor: int) -> list[list[float | None]]:
    size = len(moments)
    if not size:
        return []
    request = {"columns": np.array(list(moments), np.int64)}
    counts = pooled("pair-counts", request, size * size).reshape(size, size)
    request |= {
        "pairs": counts >= floor,
        "centres": np.array([column.mean for column in moments.values()]),
        "scales": np.array([spread_of(column, column.count) for column in moments.values()]),
    }
    sums, squares, products = pooled("pair-sums", request, 3 * size * size).reshape(3, size, size) / 2.0**_PRODUCT_BITS
    rows = np.maximum(counts, 1)
    spreads = squares - sums * sums / rows
    # Rounding each row's term leaves a column that is constant over a pair's rows a trace of spread.
    varies = spreads > rows * 2.0 ** (4 - _PRODUCT_BITS)
    known = request["pairs"] & varies & varies.T
    values = (products - sums * sums.T / rows) / np.sqrt(np.where(known, spreads * spreads.T, 1))
    matrix: list[list[float | None]] = np.where(known, values.clip(-1, 1).astype(object), np.array(None)).tolist()
    return matrix


def _count_ranges(columns: list[Column], request: Weights) -> Array:
    numbers = requested_numbers(columns, request)
    edges = array_in(request, "edges", np.float64, len(numbers), _MOST_EDGES)
    ranges = (own.searchsorted(values[~np.isnan(values)], "right") for values, own in zip(numbers, edges, strict=True))
    return np.array([np.bincount(own, minlength=_MOST_EDGES + 1) for own in ranges], np.int64)


def _count_pairs(columns: list[Column], request: Weights) -> Array:
    filled = np.array([~np.isnan(values) for values in requested_numbers(columns, request)], np.float64)
    counts: Array = (filled @ filled.T).astype(np.int64)
    return counts


def _sum_pairs(columns: list[Column], request: Weights) -> Array:
    numbers = requested_numbers(columns, request)
    size = len(numbers)
    centres, scales = (array_in(request, name, np.float64, size) for name in ("centres", "scales"))
    sums: Array = _pair_sums((np.stack(numbers, axis=1) - centres) / scales)
    return np.where(array_in(request, "pairs", np.bool_, size, size), sums, 0)


@njit(cache=True, nogil=True)
def _pair_sums(values: Array) -> Array:
    """Over the rows that have both columns of a pair: the first's sum, its squares, and the products."""
    size, unit = values.shape[1], 2.0**_PRODUCT_BITS
    sums = np.zeros((3, size, size), np.int64)
    for row in values:
        for i in range(size):
            if np.isnan(row[i]):
                continue
            plain, square = np.int64(np.rint(row[i] * unit)), np.int64(np.rint(row[i] * row[i] * unit))
            for j in range(size):
                if not np.isnan(row[j]):
                    sums[0, i, j] += plain
                    sums[1, i, j] += square
                    sums[2, i, j] += np.int64(np.rint(row[i] * row[j] * unit))
    return sums
