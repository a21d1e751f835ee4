"""The bins of each feature: quantile ranges of a number, or the frequent categories of a text."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import model_validator

from fedledger.config.schema import Terms
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array
from fedledger.tables.frequent_values import frequent_categories
from fedledger.tables.pooling import PooledSum
from fedledger.tables.prefix_search import Chooser, KeyRanges, numbers_at, search
from fedledger.tables.reading.table import Column, ColumnType, TextColumn

# With the bin of the missing values, a bin's number fits a byte.
MAX_BINS = 255
# An edge lies within about this share of a bin from its exact quantile.
_RANGES_A_BIN = 4


class BinCount(Document):
    """How many bins a feature has, that of the missing values included, and whether their order means nothing."""

    size: int
    categorical: bool


class FeatureBins(Document):
    """A feature's bins. A number's bin is the count of `edges` up to it. The last bin holds the missing values."""

    name: str
    edges: list[float] = []
    categories: list[str] | None = None

    @model_validator(mode="after")
    def _fit_a_byte(self) -> Self:
        # The kernels index by these bins unchecked, and in the first round they come from the aggregator.
        if (self.edges and self.categories is not None) or self.count.size > MAX_BINS + 1:
            raise ValueError("a feature has either edges or categories, and its bins must fit a byte")
        return self

    @property
    def count(self) -> BinCount:
        """What another party may know of them."""
        if self.categories is None:
            return BinCount(size=len(self.edges) + 2, categorical=False)
        return BinCount(size=len(self.categories) + 1, categorical=True)

    def bins_of(self, column: Column) -> Array:
        """Returns each row's bin. A category that is not listed counts as missing."""
        missing = self.count.size - 1
        if isinstance(column, TextColumn):
            codes = column.coded_as(self.categories or [])
            return np.where(codes < 0, missing, codes)
        found = np.array(self.edges, np.float32).searchsorted(column.astype(np.float32), "right")
        return np.where(np.isnan(column), missing, found)


def binned(features: Sequence[FeatureBins], columns: Sequence[Column], rows: int) -> Array:
    """Returns a table's bins, a byte for each row and feature."""
    bins = np.empty((rows, len(features)), np.uint8)
    for index, (feature, column) in enumerate(zip(features, columns, strict=True)):
        bins[:, index] = feature.bins_of(column)
    return bins


def find_bins(pooled: PooledSum, features: Sequence[ColumnType], terms: Terms) -> list[FeatureBins]:
    """Agrees on every feature's bins. They depend on the pooled rows alone, and not on which site holds which."""
    most = min(MAX_BINS, terms.trees.bins or (256 if terms.table.split == "rows" else 32))
    floor = terms.table.min_count
    numeric = [index for index, feature in enumerate(features) if not feature.categorical]
    ranges = search(pooled, dict.fromkeys(numeric, _large_ranges(most, floor)), 32)
    floors = {index: floor for index, feature in enumerate(features) if feature.categorical}
    categories = frequent_categories(pooled, floors, MAX_BINS)
    return [
        FeatureBins(name=feature.name, categories=categories[index])
        if feature.categorical
        else FeatureBins(name=feature.name, edges=_edges(ranges[index], most))
        for index, feature in enumerate(features)
    ]


def _large_ranges(bins: int, floor: int) -> Chooser:
    """A range with fewer rows than the floor is never divided, so no edge is a value that only they hold."""

    def choose(ranges: KeyRanges) -> Array:
        large = ranges.counts * (_RANGES_A_BIN * bins) >= ranges.counts.sum()
        chosen: Array = (ranges.counts >= floor) & (large | (len(ranges.counts) <= bins))
        return chosen

    return choose


def _edges(ranges: KeyRanges, bins: int) -> list[float]:
    """Joins neighbouring ranges into bins that share the remaining rows equally."""
    counts = ranges.counts.tolist()
    firsts: list[int] = []
    remaining, in_bin = sum(counts), 0
    for index, count in enumerate(counts):
        bins_left = bins - len(firsts)
        full = (2 * in_bin + count) * bins_left >= 2 * remaining
        if in_bin and bins_left > 1 and (full or len(counts) - index < bins_left):
            firsts.append(index)
            remaining, in_bin = remaining - in_bin, 0
        in_bin += count
    edges: list[float] = numbers_at(ranges.starts[firsts], 32).tolist()
    return edges
