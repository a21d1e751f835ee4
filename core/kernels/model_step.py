"""Adds a round's aggregate to the model, as the fraud proof in `Steps.sol` does for one coordinate."""

import numpy as np

from fedledger.kernels.aggregate import Aggregate
from fedledger.protocol.layout import Array, Tensor, Weights, flat


def next_model(weights: Weights, aggregate: Aggregate) -> Weights:
    """The weights with the aggregate added, in their own types."""
    layout = aggregate.layout
    exponents = layout.spread(aggregate.exponents)
    stepped = {}
    for tensor, values, _ in layout.spans():
        new = _step(tensor, flat(weights[tensor.name]), aggregate.values[values], exponents[values])
        stepped[tensor.name] = new.view(tensor.dtype).reshape(tensor.shape)
    return stepped


def _step(tensor: Tensor, old: Array, values: Array, exponents: Array) -> Array:
    if tensor.discrete:
        change = np.trunc(np.ldexp(values.astype(np.float64), exponents))
        # Wraps as the tensor's own type does; a boolean is the lowest bit.
        new = old.astype(np.int64) + np.clip(change, -(2.0**62), 2.0**62).astype(np.int64)
        return (new & 1 if old.dtype == bool else new).astype(old.dtype)
    # One IEEE rounding of the integer and one of the sum. A zero leaves the bits alone, even a NaN's.
    new = np.where(values == 0, old, old + np.ldexp(values.astype(old.dtype), exponents))
    # Rounding or noise must not push a variance below zero, where the model would give NaN.
    return np.where(new < 0, 0, new) if tensor.role == "variance" else new
