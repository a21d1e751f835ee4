"""Counts, means and variances of columns, from pooled integers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedledger.errors import Malformed
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.fixed_point import MAX_ROWS, from_wide, wide_sum
from fedledger.tables.messages import array_in, document_array, document_in
from fedledger.tables.pooling import PooledSum
from fedledger.tables.reading.table import Column, Table, TextColumn, present

# Sizes are counted in steps of a factor 16, from 2 ** -128 to 2 ** 128.
_SIZE_BITS = 4
_SIZES = 65


@dataclass(frozen=True)
class ColumnMoments:
    """The values that a column has, their mean, and the sum of their squared deviations from it."""

    count: int
    mean: float
    squares: float


class _CategoryLists(Document):
    categories: dict[int, list[str]]


def row_counts(pooled: PooledSum, columns: int) -> tuple[int, list[int]]:
    """Returns the pooled table's rows, and how many of them have a value in each column."""
    rows, *counts = pooled("row-counts", {}, columns + 1).tolist()
    if not 0 < rows <= MAX_ROWS or not all(0 <= count <= rows for count in counts):
        raise Malformed("the sites' row counts add up to an impossible number")
    return rows, counts


def count_rows(table: Table, request: Weights) -> Array:
    """A site's half of `row_counts`."""
    return np.array([table.rows, *(np.count_nonzero(present(column)) for column in table.columns)], np.int64)


def category_counts(pooled: PooledSum, categories: Mapping[int, list[str]]) -> dict[int, list[int]]:
    """Returns, by column, the rows that hold each of its categories."""
    sizes = [len(listed) for listed in categories.values()]
    if not sum(sizes):
        return {column: [] for column in categories}
    request = {"categories": document_array(_CategoryLists(categories=dict(categories)))}
    pieces = np.split(pooled("category-counts", request, sum(sizes)), np.cumsum(sizes)[:-1])
    return {column: piece.tolist() for column, piece in zip(categories, pieces, strict=True)}


def count_categories(columns: list[Column], request: Weights) -> Array:
    """A site's half of `category_counts`."""
    counts = []
    for index, categories in document_in(request, "categories", _CategoryLists).categories.items():
        column = columns[index]
        if not isinstance(column, TextColumn):
            raise Malformed("categories are asked of a column of numbers")
        counts.append(np.bincount(column.coded_as(categories) + 1, minlength=len(categories) + 1)[1:])
    return np.concatenate(counts)


def column_moments(pooled: PooledSum, columns: Sequence[int]) -> dict[int, ColumnMoments]:
    """Returns the moments of columns of numbers, in three passes: for their size, their mean and their spread."""
    if not columns:
        return {}
    request = {"columns": np.array(columns, np.int64)}
    sizes = pooled("sizes", request, len(columns) * _SIZES).reshape(-1, _SIZES)
    counts = sizes.sum(axis=1).tolist()
    largest = np.array([np.flatnonzero(row).max(initial=0) for row in sizes])
    # A deviation from the mean is at most twice the largest value.
    scales = np.ldexp(2.0, _SIZE_BITS * largest - 128)

    def sums(centres: list[float], power: int) -> list[float]:
        asked = request | {"centres": np.array(centres), "scales": scales, "power": np.array([power])}
        return [from_wide(limbs) for limbs in pooled("power-sums", asked, 2 * len(columns)).reshape(-1, 2)]

    totals = zip(sums([0.0] * len(columns), 1), scales.tolist(), counts, strict=True)
    means = [total * scale / max(count, 1) for total, scale, count in totals]
    squares = [max(total, 0) * scale * scale for total, scale in zip(sums(means, 2), scales.tolist(), strict=True)]
    return dict(zip(columns, map(ColumnMoments, counts, means, squares), strict=True))


def spread_of(moments: ColumnMoments, rows: int) -> float:
    """Returns the standard deviation over `rows` rows, of which the missing hold the mean. It is 1 for a constant."""
    return math.sqrt(moments.squares / rows) or 1.0


def count_sizes(columns: list[Column], request: Weights) -> Array:
    """A site's half of the first pass: how many values lie under each power of 16, and not under the one before."""
    counts = []
    for values in requested_numbers(columns, request):
        exponents = np.frexp(np.maximum(np.abs(values[~np.isnan(values)]), 2.0**-129))[1]
        counts.append(np.bincount((exponents + 128 + _SIZE_BITS - 1) // _SIZE_BITS, minlength=_SIZES))
    return np.array(counts, np.int64)


def sum_powers(columns: list[Column], request: Weights) -> Array:
    """A site's half of the other passes: the sums of scaled deviations, or of their squares."""
    numbers = requested_numbers(columns, request)
    centres, scales = (array_in(request, name, np.float64, len(numbers)) for name in ("centres", "scales"))
    squared = array_in(request, "power", np.int64, 1)[0] == 2
    sums = []
    for values, centre, scale in zip(numbers, centres, scales, strict=True):
        deviations = (values[~np.isnan(values)] - centre) / scale
        sums.append(wide_sum(deviations * deviations if squared else deviations))
    return np.array(sums, np.int64)


def requested_numbers(columns: list[Column], request: Weights) -> list[Array]:
    """Returns the columns of numbers that a request names."""
    named = [columns[index] for index in array_in(request, "columns", np.int64, None)]
    numbers = [column for column in named if not isinstance(column, TextColumn)]
    if len(numbers) < len(named):
        raise Malformed("numbers are asked of a column of categories")
    return numbers
