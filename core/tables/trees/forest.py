"""Trees as arrays, and the leaves that binned rows reach in them."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numba import njit

from fedledger.errors import Malformed
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.messages import array_in

LEAF = -1
MASK_BYTES = 32


@dataclass(frozen=True)
class Forest:
    """The nodes of any number of trees. With several outputs, the trees take them in turn.

    A node splits on `feature`, or is a `LEAF` with a `value`. Bit b of its `goes_left` sends bin b to the node `left`,
    and otherwise a row goes to the node after that. No Hessian sum or row count is kept, since rows can be rebuilt
    from those.
    """

    roots: Array
    feature: Array
    left: Array
    goes_left: Array
    value: Array

    @classmethod
    def of_leaves(cls, trees: int) -> Self:
        """Returns trees that have not been split yet."""
        return cls(
            np.arange(trees, dtype=np.int32),
            np.full(trees, LEAF, np.int32),
            np.zeros(trees, np.int32),
            np.zeros((trees, MASK_BYTES), np.uint8),
            np.zeros(trees, np.float32),
        )

    @classmethod
    def from_arrays(cls, arrays: Weights, features: int) -> Self:
        """Reads another party's forest, once every path in it is known to end at a leaf."""
        feature = array_in(arrays, "feature", np.int32, None)
        size = len(feature)
        roots, left = array_in(arrays, "roots", np.int32, None), array_in(arrays, "left", np.int32, size)
        splits = np.flatnonzero(feature != LEAF)
        sound = (
            ((feature >= LEAF) & (feature < features)).all()
            and ((roots >= 0) & (roots < size)).all()
            and ((left[splits] > splits) & (left[splits] < size - 1)).all()
        )
        if not sound:
            raise Malformed("a tree refers to a node or a feature that does not exist")
        goes_left = array_in(arrays, "goes_left", np.uint8, size, MASK_BYTES)
        return cls(roots, feature, left, goes_left, array_in(arrays, "value", np.float32, size))

    @property
    def size(self) -> int:
        """The nodes of all the trees."""
        return len(self.feature)

    def arrays(self) -> Weights:
        """Returns the forest as named arrays."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def joined(self, later: "Forest") -> "Forest":
        """Returns this forest followed by another."""
        moved = later.arrays() | {
            "roots": later.roots + self.size,
            "left": np.where(later.feature == LEAF, 0, later.left + self.size),
        }
        return Forest(**{name: np.concatenate([own, moved[name]]) for name, own in self.arrays().items()})

    def left_bins(self, node: int) -> Array:
        """Returns, for each of 256 bins, whether a node sends it left."""
        return np.unpackbits(self.goes_left[node], bitorder="little").astype(bool)

    def leaves(self, bins: Array, first_tree: int = 0, stop_tree: int | None = None) -> Array:
        """Returns the leaf that each row reaches, for each of some trees."""
        found: Array = _descend(bins, self.roots[first_tree:stop_tree], self.feature, self.left, self.goes_left)
        return found

    def starts_with(self, earlier: "Forest") -> bool:
        """Whether this forest grew out of another."""
        own = self.arrays()
        return all(np.array_equal(own[name][: len(array)], array) for name, array in earlier.arrays().items())


class RunningMargins:
    """Some rows' margins under a growing forest. Each tree is walked once."""

    def __init__(self, bins: Array, outputs: int, base: float) -> None:
        self._bins = bins
        self._base = base
        self._forest = Forest.of_leaves(0)
        self._margins = np.full((outputs, len(bins)), base)

    def under(self, forest: Forest) -> Array:
        """Returns a margin for each output and row."""
        if not forest.starts_with(self._forest):
            self._forest = Forest.of_leaves(0)
            self._margins.fill(self._base)
        outputs = len(self._margins)
        for first in range(len(self._forest.roots), len(forest.roots), outputs):
            self._margins += forest.value[forest.leaves(self._bins, first, first + outputs)]
        self._forest = forest
        return self._margins


@njit(cache=True, nogil=True)
def _descend(bins: Array, roots: Array, feature: Array, left: Array, goes_left: Array) -> Array:
    leaves = np.empty((len(roots), len(bins)), np.int32)
    for tree in range(len(roots)):
        for row in range(len(bins)):
            node = roots[tree]
            while feature[node] != LEAF:
                own = bins[row, feature[node]]
                node = left[node] + 1 - ((goes_left[node, own >> 3] >> (own & 7)) & 1)
            leaves[tree, row] = node
    return leaves
