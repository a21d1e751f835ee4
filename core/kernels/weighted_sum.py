"""The weighted sum of clipped updates, from which the FedAvg mean follows."""

from collections.abc import Sequence

import numpy as np
from numba import njit

from fedledger.kernels.clipping import clipped_scales
from fedledger.kernels.rows import prefetch, values_at
from fedledger.kernels.threads import over_chunks
from fedledger.protocol.layout import CHUNK, Array
from fedledger.protocol.update import MIN_EXPONENT, Updates

# Bits kept below the largest update's last one, so that it does not cost smaller updates their precision.
GUARD_BITS = 15


def weighted_sum(
    updates: Updates,
    weights: Sequence[int],
    clips: Sequence[int],
    chunks: range,
    grid: int | None = None,
    divisor: int | None = None,
) -> tuple[Array, Array]:
    """The int64 sums over `chunks`, and each chunk's exponent.

    A `grid` fixes that exponent beforehand. It must be coarse enough for every clipped value to fit 30 bits.
    With a `divisor` the sums are divided by it in the same pass, and are int32.
    """
    starts = updates.layout.starts
    mantissas, exponents = clipped_scales(updates, clips)
    factors = np.array(weights, np.int32).reshape(-1)
    if grid is None:
        common = exponents[factors > 0].max(axis=0, initial=MIN_EXPONENT) - GUARD_BITS
    else:
        common = np.full(exponents.shape[1], grid, np.int32)
    shifts = np.clip(common + GUARD_BITS - exponents, 0, 31).astype(np.int32)
    sums = np.empty(updates.layout.size, np.int64 if divisor is None else np.int32)
    over_chunks(
        lambda first, stop: _add(updates.addresses, starts, mantissas, shifts, factors, divisor, first, stop, sums),
        chunks,
        updates,
    )
    return sums[starts[chunks.start] : starts[chunks.stop]], common[chunks.start : chunks.stop]


@njit(cache=True, nogil=True, inline="always")
def scaled(value: np.int16, mantissa: np.int32, shift: np.int32) -> np.int32:
    """`value * mantissa / 2 ** shift`, truncated. The casts keep numba from widening to 64 bits."""
    product = np.int32(np.int32(value) * mantissa)
    size = np.int32(np.uint32(abs(product)) >> np.uint32(shift & 31))
    return np.int32(-size) if product < 0 else size


@njit(cache=True, nogil=True, inline="always", error_model="numpy")
def quotient(dividend: np.int64, divisor: int) -> np.int32:
    """Truncated and saturating. In float64 it is the same integer while the dividend is under 2 ** 53, and faster."""
    return np.int32(min(max(np.float64(dividend) / divisor, 1 - 2.0**31), 2.0**31 - 1))


@njit(cache=True, nogil=True, error_model="numpy")
def _add(
    addresses: Array,
    starts: Array,
    mantissas: Array,
    shifts: Array,
    weights: Array,
    divisor: int | None,
    first: int,
    stop: int,
    out: Array,
) -> None:
    sums = np.empty(CHUNK, np.int64)
    for chunk in range(first, stop):
        target = out[starts[chunk] : starts[chunk + 1]]
        for i in range(len(target)):
            sums[i] = 0
        for row in range(len(addresses)):
            weight, mantissa, shift = weights[row], mantissas[row], shifts[row, chunk]
            if weight:
                prefetch(addresses[row], starts[chunk + 1])
                source = values_at(addresses[row], starts[chunk], starts[chunk + 1])
                for i in range(len(target)):
                    sums[i] += scaled(source[i], mantissa, shift) * weight
        if divisor is None:
            for i in range(len(target)):
                target[i] = sums[i]
        else:
            for i in range(len(target)):
                target[i] = quotient(sums[i], divisor)
