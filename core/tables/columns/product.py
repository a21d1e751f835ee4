"""The one secret computation by columns: sums of one site's vectors, weighted by another site's matrix.

The vector's holder has `vectors`, by output, row and component. Its peer has a matrix, by row and column. Both know
`groups`, which puts each output's rows into disjoint groups. The holder learns, for each group, the product of the
matrix's transpose and the vectors over that group's rows, and the peer learns nothing. Every back end gives the same
integers.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numba import njit

from fedledger.protocol.layout import Array, Weights
from fedledger.tables.peers import Post
from fedledger.tables.trees.histograms import NO_GROUP, histograms_of


@dataclass(frozen=True)
class RowGroups:
    """For each output and row, a group under `count`, or `NO_GROUP`. No group spans two outputs."""

    of_row: Array
    count: int


@dataclass(frozen=True)
class OneHotBins:
    """The matrix that has a 1 in the bin of each feature. Its product with gradients is their histogram."""

    bins: Array
    offsets: Array

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns."""
        return len(self.bins), int(self.offsets[-1])

    def rows(self, first: int, stop: int) -> Array:
        """Returns some rows in full."""
        cells = self.bins[first:stop] + self.offsets[:-1]
        dense = np.zeros((len(cells), self.shape[1]), np.int64)
        np.put_along_axis(dense, cells, 1, axis=1)
        return dense

    def times(self, vectors: Array, groups: RowGroups) -> Array:
        """Returns the product in the clear, modulo 2 ** 64. The vectors have two components."""
        sums: Array = histograms_of(self.bins, self.offsets, vectors, groups.of_row, groups.count)
        return sums


@dataclass(frozen=True)
class DenseMatrix:
    """Any matrix of int64."""

    values: Array

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns."""
        return len(self.values), self.values.shape[1]

    def rows(self, first: int, stop: int) -> Array:
        """Returns some rows."""
        return self.values[first:stop]

    def times(self, vectors: Array, groups: RowGroups) -> Array:
        """Returns the product in the clear, modulo 2 ** 64, by group, column and component."""
        return np.ascontiguousarray(_times(self.values, vectors, groups.of_row, groups.count).transpose(0, 2, 1))


Matrix = OneHotBins | DenseMatrix


class VectorSide(Protocol):
    """The holder's part in the products of one round's vectors."""

    def offer(self) -> Weights:
        """Returns the hidden vectors, to be sealed for each peer."""

    def announce(self, post: Post, peer: int, groups: RowGroups) -> None:
        """Does whatever must come before the peer's answer for these groups."""

    def open(self, post: Post, peer: int, groups: RowGroups, width: int) -> Array:
        """Returns the product with a peer's matrix of this width, by group, column and component."""


class MatrixSide(Protocol):
    """The peer's part in the products of one round's vectors."""

    def answer(self, post: Post, holder: int, matrix: Matrix, groups: RowGroups) -> None:
        """Sends what lets the holder open the product."""


@njit(cache=True, nogil=True)
def _times(matrix: Array, vectors: Array, groups: Array, count: int) -> Array:
    sums = np.zeros((count, vectors.shape[2], matrix.shape[1]), np.int64)
    for output in range(len(groups)):
        for row in range(len(matrix)):
            if groups[output, row] != NO_GROUP:
                for component in range(vectors.shape[2]):
                    total, factor = sums[groups[output, row], component], vectors[output, row, component]
                    for column in range(len(total)):
                        total[column] += matrix[row, column] * factor
    return sums
