"""Rounds a change to 16-bit integers, with one power-of-two scale a chunk, in one pass over memory."""

import math

import numpy as np
from numba import njit

from fedledger.protocol.layout import CHUNK, Array
from fedledger.protocol.update import MAX_EXPONENT, MAX_VALUE, MIN_EXPONENT, Diverged

# A chunk's largest value keeps this many bits.
VALUE_BITS = 15
UNENCODABLE = "the update is not finite, or is too large to encode"


def quantise_into(values: Array, exponents: Array, starts: Array, new: Array, old: Array | None = None) -> None:
    """Writes the quantised `new - old`, or `new` alone, to `values` and `exponents`.

    `new` and `old` are contiguous vectors of one float type, which reach from the first of `starts` to the last.
    """
    size = starts[-1] - starts[0]
    if any(vector is not None and vector.shape != (size,) for vector in (values, new, old)):
        raise ValueError(f"a change of shape {new.shape}, where the model has {size} values")
    scratch = np.empty((2, CHUNK), new.dtype)
    if not _quantise(values, exponents, starts, new, old, scratch[0], scratch[1], scratch[1].view(f"u{new.itemsize}")):
        raise Diverged(UNENCODABLE)


def load_kernel() -> None:
    """Loads the compiled kernel, so that processes forked from this one need not."""
    zero = np.zeros(1, np.float32)
    quantise_into(np.empty(1, np.int16), np.empty(1, np.int8), np.arange(2), zero, zero)


@njit(cache=True, nogil=True)
def _quantise(
    values: Array,
    exponents: Array,
    starts: Array,
    new: Array,
    old: Array | None,
    change: Array,
    sizes: Array,
    size_bits: Array,
) -> bool:
    """Returns whether every value could be encoded. `size_bits` is the memory of `sizes`, as unsigned integers."""
    for chunk in range(len(starts) - 1):
        first, stop = starts[chunk] - starts[0], starts[chunk + 1] - starts[0]
        after, target = new[first:stop], values[first:stop]
        if old is None:
            for i in range(len(after)):
                change[i] = after[i]
        else:
            before = old[first:stop]
            for i in range(len(after)):
                change[i] = after[i] - before[i]
        for i in range(len(after)):
            sizes[i] = abs(change[i])
        # Sizes have the order of their bits, with NaN on top, and only a maximum of integers is vectorised.
        top = size_bits[0]
        for i in range(len(after)):
            top = max(top, size_bits[i])
        size_bits[0] = top
        peak = sizes[0]
        if not peak < 2.0 ** (MAX_EXPONENT + VALUE_BITS):
            return False
        exponent = max(math.frexp(peak)[1] - VALUE_BITS, MIN_EXPONENT) if peak else MIN_EXPONENT
        exponents[chunk] = exponent
        # Through the array, so that the arithmetic stays in the change's own type.
        sizes[0], sizes[1] = math.ldexp(1.0, -exponent), MAX_VALUE
        scale, limit = sizes[0], sizes[1]
        for i in range(len(after)):
            target[i] = np.int32(min(max(np.rint(change[i] * scale), -limit), limit))
    return True
