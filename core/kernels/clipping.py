"""Exact norms, and clip factors that never leave an update over its limit.

A clip factor is one integer, `shift << 16 | mantissa`, and stands for `mantissa / 2 ** (15 + shift)`.
"""

from collections.abc import Sequence
from fractions import Fraction
from math import frexp, isqrt, ldexp, sqrt
from statistics import median_low

import numpy as np
from numba import njit

from fedledger.kernels.rows import values_at
from fedledger.kernels.threads import over_chunks
from fedledger.protocol.layout import Array
from fedledger.protocol.update import MAX_EXPONENT, MIN_EXPONENT, Updates

UNCLIPPED = 1 << 15


def squared_norms(updates: Updates, counted: Array | None = None) -> list[int]:
    """Each update's exact squared L2 norm, in units of `4 ** MIN_EXPONENT`.

    It covers the chunks that `counted` marks, and by default those of the parameters.
    """
    layout = updates.layout
    if counted is None:
        counted = np.arange(layout.chunks) < layout.parameter_chunks

    def work(first: int, stop: int) -> Array:
        sums = np.zeros((len(updates), MAX_EXPONENT - MIN_EXPONENT + 1), np.int64)
        _squares_by_exponent(updates.addresses, updates.exponents, layout.starts, counted, first, stop, sums)
        return sums

    sums = np.sum(over_chunks(work, range(layout.chunks), updates), axis=0)
    return [sum(int(row[place]) << 2 * int(place) for place in np.flatnonzero(row)) for row in sums]


def clip_factor(squared_norm: int, squared_limit: int) -> int:
    """The clip factor that scales an update down to a limit on its norm. It is rounded down."""
    if squared_norm <= squared_limit:
        return UNCLIPPED
    shift = ((squared_norm // squared_limit).bit_length() - 1) // 2
    return shift << 16 | isqrt((squared_limit << 2 * (15 + shift)) // squared_norm)


def clip_factors(norms: Sequence[int], squared_limit: int | Fraction) -> list[int]:
    """The clip factor for each of several squared norms."""
    return [clip_factor(norm, max(1, int(squared_limit))) for norm in norms]


def median_squared_norm(norms: Sequence[int]) -> int:
    """The median of the squared norms that are not zero."""
    return median_low([norm for norm in norms if norm] or [0])


def length(squared_norm: int) -> float:
    """The L2 norm that an exact squared norm stands for."""
    return ldexp(sqrt(squared_norm), MIN_EXPONENT)


def as_clip(share: float) -> int:
    """Encodes a number up to 1 as a clip factor. The least is far too small to leave anything of an update."""
    fraction, exponent = frexp(max(share, 2.0**-400))
    return UNCLIPPED if share >= 1 else -exponent << 16 | int(fraction * UNCLIPPED)


def as_share(clip: int) -> float:
    """The number that a clip factor stands for."""
    return ldexp(clip & 0xFFFF, -15 - (clip >> 16))


def clipped_scales(updates: Updates, clips: Sequence[int]) -> tuple[Array, Array]:
    """Each row's mantissa, and its chunks' exponents once the clip factor's shift is taken off."""
    factors = np.array(clips, np.int32).reshape(-1)
    return factors & 0xFFFF, updates.exponents - (factors >> 16)[:, None]


@njit(cache=True, nogil=True)
def _squares_by_exponent(
    addresses: Array, exponents: Array, starts: Array, counted: Array, first: int, stop: int, sums: Array
) -> None:
    for row in range(len(addresses)):
        for chunk in range(first, stop):
            if counted[chunk]:
                own, total = values_at(addresses[row], starts[chunk], starts[chunk + 1]), np.int64(0)
                # A product fits 32 bits, and numba would multiply in 64, at a quarter of the speed.
                for i in range(len(own)):
                    total += np.int32(own[i] * own[i])
                sums[row, exponents[row, chunk] - MIN_EXPONENT] += total
