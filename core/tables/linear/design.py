"""A table as a linear model sees it: standardised numbers, and an indicator for each category."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedledger.errors import BadInput
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array
from fedledger.tables.frequent_values import frequent_categories
from fedledger.tables.moments import column_moments, row_counts, spread_of
from fedledger.tables.pooling import PooledSum
from fedledger.tables.reading.table import Column, TableSchema, TextColumn

MAX_WEIGHTS = 1_000
_MAX_CATEGORIES = 255


class LinearFeature(Document):
    """How one column is encoded. A missing number counts as the mean, and an unlisted category sets no indicator."""

    name: str
    mean: float = 0.0
    spread: float = 1.0
    categories: list[str] | None = None

    @property
    def width(self) -> int:
        """The weights that it has for each output."""
        return 1 if self.categories is None else len(self.categories)


def find_encoding(pooled: PooledSum, schema: TableSchema, floor: int) -> list[LinearFeature]:
    """Agrees on each column's mean and spread, or on its frequent categories."""
    features = schema.features
    rows, counts = row_counts(pooled, len(features) + (schema.label is not None))
    numeric = [index for index, feature in enumerate(features) if not feature.categorical and counts[index] >= floor]
    moments = column_moments(pooled, numeric)
    floors = {index: floor for index, feature in enumerate(features) if feature.categorical}
    categories = frequent_categories(pooled, floors, _MAX_CATEGORIES)
    # A column of numbers with too few values has no mean that may be shared, and so gets no weight.
    return [
        LinearFeature(name=feature.name, mean=moments[index].mean, spread=spread_of(moments[index], rows))
        if index in moments
        else LinearFeature(name=feature.name, categories=categories.get(index, []))
        for index, feature in enumerate(features)
    ]


def require_solvable(weights: int) -> None:
    """Refuses a model whose system of equations would be too large to send and solve."""
    if weights > MAX_WEIGHTS:
        raise BadInput(
            f"the linear model would have {weights} weights, one for each number, category and class, and the limit is "
            f"{MAX_WEIGHTS}; ignore some columns, raise min_count, or use boosted trees"
        )


@dataclass(frozen=True)
class DesignMatrix:
    """A sparse matrix with one entry in each row for the intercept, and one for each feature that has weights."""

    width: int
    places: Array
    values: Array

    @classmethod
    def of(cls, features: Sequence[LinearFeature], columns: Sequence[Column], rows: int) -> Self:
        """Encodes a table. The intercept is the first column."""
        used = [(feature, column) for feature, column in zip(features, columns, strict=True) if feature.width]
        places, values = np.zeros((rows, len(used) + 1), np.int32), np.ones((rows, len(used) + 1))
        width = 1
        for entry, (feature, column) in enumerate(used, 1):
            if isinstance(column, TextColumn):
                codes = column.coded_as(feature.categories or [])
                places[:, entry], values[:, entry] = width + np.maximum(codes, 0), codes >= 0
            else:
                places[:, entry], values[:, entry] = width, np.nan_to_num((column - feature.mean) / feature.spread)
            width += feature.width
        return cls(width, places, values)

    def margins(self, weights: Array) -> Array:
        """Returns a margin for each output and row. The terms are added in a fixed order."""
        margins = np.zeros((len(weights), len(self.values)))
        for entry in range(self.values.shape[1]):
            margins += weights[:, self.places[:, entry]] * self.values[:, entry]
        return margins

    def dense(self) -> Array:
        """Returns the whole matrix."""
        matrix = np.zeros((len(self.values), self.width))
        np.put_along_axis(matrix, self.places, self.values, axis=1)
        return matrix
