"""Arithmetic that gives the same bits on every machine, and sums that do not depend on how rows are divided.

Each row's term is rounded to an integer before it is added. Floats pass only through IEEE 754's basic operations.
"""

import math
from decimal import Context, Decimal

import numpy as np

from fedledger.protocol.layout import Array

# With terms of about 30 bits, no sum over this many rows overflows.
MAX_ROWS = 2**30
_LIMB = 2**30
_LN_2 = 0.6931471805599453


def exp_of_negative(values: Array) -> Array:
    """Returns `exp(values)` for values up to 0, within 1e-12 of its size. A library's `exp` varies by platform."""
    clipped = np.maximum(values, -700.0)
    halvings = np.rint(clipped / _LN_2)
    rest = clipped - halvings * _LN_2
    series = np.ones_like(rest)
    for order in range(10, 0, -1):
        series *= rest
        series /= order
        series += 1
    powers: Array = np.ldexp(series, halvings.astype(np.int32))
    return powers


def natural_log(value: float) -> float:
    """Returns the logarithm by decimal arithmetic, which is correctly rounded on every platform."""
    return float(Decimal(value).ln(Context(prec=20)))


def probabilities(margins: Array) -> Array:
    """Returns the sigmoid of one row of margins, or the softmax over several. Each column is one example."""
    if len(margins) == 1:
        small = exp_of_negative(-np.abs(margins))
        sigmoid: Array = np.where(margins >= 0, 1.0, small) / (1 + small)
        return sigmoid
    powers = exp_of_negative(margins - margins.max(axis=0))
    shares: Array = powers / sum(powers[1:], powers[0])
    return shares


def rounded(values: Array, bits: int) -> Array:
    """Returns the values as int64 with this many fractional bits."""
    return np.rint(values * 2.0**bits).astype(np.int64)


def wide_sum(values: Array) -> list[int]:
    """Sums values of size up to 1 with 60 fractional bits, as two integers that can each be added over sites."""
    scaled = values * _LIMB
    high = np.rint(scaled)
    total = int(high.astype(np.int64).sum()) * _LIMB + int(rounded(scaled - high, 30).sum())
    return list(divmod(total, _LIMB))


def from_wide(limbs: Array) -> float:
    """Returns the number that pooled results of `wide_sum` stand for."""
    return (int(limbs[0]) * _LIMB + int(limbs[1])) / _LIMB**2


def solve(matrix: Array, right: Array) -> Array:
    """Solves a positive definite system for each column of `right`, by elimination in a fixed order.

    An unknown that rounding has left without a pivot depends on the earlier ones, and is set to zero.
    """
    size = len(matrix)
    system = np.concatenate([matrix, right], axis=1, dtype=np.float64)
    for row in range(size):
        pivot = system[row, row]
        if not pivot > math.ldexp(matrix[row, row], -40):
            system[row] = 0
            continue
        system[row, row:] /= pivot
        system[row + 1 :, row:] -= np.outer(system[row + 1 :, row], system[row, row:])
    for row in reversed(range(size)):
        system[:row, size:] -= np.outer(system[:row, row], system[row, size:])
    return np.ascontiguousarray(system[:, size:])


def dot(first: Array, second: Array) -> float:
    """Returns an inner product that does not depend on the order of addition."""
    return math.fsum((first * second).ravel())
