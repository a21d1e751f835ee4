"""Floats that are the same on every machine: IEEE 754's basic operations, in a fixed order."""

import numpy as np

from fedledger.protocol.layout import Array


def total(array: Array) -> Array:
    """Sums along the last axis, from first to last. numpy's own sum is free to choose its order."""
    sums: Array = np.cumsum(array, axis=-1)[..., -1]
    return sums
