"""Gradients and Hessians as integers, and their sums by tree node, feature and bin."""

from collections.abc import Sequence

import numpy as np
from numba import njit

from fedledger.errors import Malformed
from fedledger.protocol.layout import Array
from fedledger.tables.fixed_point import probabilities, rounded
from fedledger.tables.target import LabelTarget
from fedledger.tables.trees.binning import BinCount

GRADIENT_BITS = 24
NO_GROUP = -1


def base_margin(target: LabelTarget) -> float:
    """Returns the margin before the first tree: even odds, or the label's mean as XGBoost's float32 holds it."""
    return 0.0 if target.classes else float(np.float32(target.mean))


def gradients_of(target: LabelTarget, margins: Array, goals: Array) -> Array:
    """Returns a gradient and a Hessian for each output and row, of the logistic, softmax or squared loss."""
    if target.classes:
        shares = probabilities(margins)
        # XGBoost doubles the softmax's Hessian, to bound the terms between classes that it leaves out.
        gradients, hessians = shares - goals, shares * (1 - shares) * (1 if target.outputs == 1 else 2)
    else:
        gradients, hessians = (margins - target.mean) / target.spread - goals, np.ones_like(margins)
    return np.stack([rounded(gradients, GRADIENT_BITS), np.maximum(rounded(hessians, GRADIENT_BITS), 1)], axis=-1)


def cell_offsets(counts: Sequence[BinCount]) -> Array:
    """Returns where each feature's bins start in a histogram, and then its length."""
    return np.cumsum([0, *(count.size for count in counts)], dtype=np.int64)


def groups_of(positions: Array, nodes: Array, forest_size: int) -> Array:
    """Turns each row's tree node into that node's place among `nodes`, or `NO_GROUP`."""
    if ((nodes < 0) | (nodes >= forest_size)).any():
        raise Malformed("a histogram is asked of a node that does not exist")
    places = np.full(forest_size, NO_GROUP, np.int32)
    places[nodes] = np.arange(len(nodes))
    groups: Array = places[positions]
    return groups


@njit(cache=True, nogil=True)
def histograms_of(bins: Array, offsets: Array, gradients: Array, groups: Array, count: int) -> Array:
    """Returns the sums of gradients and Hessians for each of `count` groups and each bin of each feature."""
    sums = np.zeros((count, offsets[-1], 2), np.int64)
    for output in range(len(groups)):
        for row in range(len(bins)):
            group = groups[output, row]
            if group != NO_GROUP:
                gradient, hessian = gradients[output, row, 0], gradients[output, row, 1]
                for feature in range(bins.shape[1]):
                    cell = offsets[feature] + bins[row, feature]
                    sums[group, cell, 0] += gradient
                    sums[group, cell, 1] += hessian
    return sums
