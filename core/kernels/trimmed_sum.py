"""The coordinate-wise sum of clipped updates without the extremes: trimmed mean and median (Yin 2018)."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numba import njit

from fedledger.kernels.clipping import clipped_scales
from fedledger.kernels.rows import prefetch, values_at
from fedledger.kernels.threads import over_chunks
from fedledger.kernels.weighted_sum import scaled
from fedledger.protocol.layout import CHUNK, Array
from fedledger.protocol.update import MAX_VALUE, MIN_EXPONENT, Updates

_HALF = CHUNK // 2


def trimmed_sum(
    updates: Updates, trim: int, clips: Sequence[int], chunks: range, nearest: bool = False
) -> tuple[Array, Array]:
    """The sums over `chunks` without the `trim` lowest and highest values, and each chunk's exponent.

    A chunk is sorted as 16-bit integers at the largest scale left after trimming `trim` scales. Only the
    trimmed scales can saturate, and a saturated value is itself trimmed, so a huge update changes nothing.

    With `nearest`, as many values are summed, but those that lie nearest the median. They are within three times
    the size of what trimming leaves, so the scale is raised by two bits.
    """
    rows, starts = len(updates), updates.layout.starts
    mantissas, exponents = clipped_scales(updates, clips)
    by_chunk = np.ascontiguousarray(exponents.T, np.int32)
    scales = np.sort(by_chunk, axis=1)
    common = np.maximum(np.minimum(scales[:, rows - 1 - trim] + 2 * nearest, scales[:, -1]), MIN_EXPONENT)
    shifts = common[:, None] + 15 - by_chunk
    network = _network(rows, None if nearest else trim)
    sums = np.zeros(updates.layout.size, np.int32)
    over_chunks(
        lambda first, stop: _sort(
            updates.addresses, starts, mantissas, shifts, network, trim, nearest, first, stop, sums
        ),
        chunks,
        updates,
    )
    return sums[starts[chunks.start] : starts[chunks.stop]], common[chunks.start : chunks.stop]


@lru_cache(maxsize=16)
def _network(rows: int, trim: int | None) -> Array:
    """Batcher's merge exchange, less the comparisons that cannot change which rows are trimmed."""
    pairs: list[tuple[int, int]] = []
    top = 1 << max(0, (rows - 1).bit_length() - 1)
    stride = top
    while stride:
        limit, side, distance = top, 0, stride
        while distance:
            pairs += [(i, i + distance) for i in range(rows - distance) if i & stride == side]
            distance, limit, side = limit - stride, limit // 2, stride
        stride //= 2
    # Walking backwards, `fate` is where a wire's value ends up, or None once that is still undecided.
    fate: list[int | None] = [row if trim is None else (row >= trim) + (row >= rows - trim) for row in range(rows)]
    needed = []
    for low, high in reversed(pairs):
        if fate[low] is None or fate[low] != fate[high]:
            needed.append((low, high))
            fate[low] = fate[high] = None
    return np.array(needed[::-1], np.uint32).reshape(-1, 2)


@njit(cache=True, nogil=True)
def _sort(
    addresses: Array,
    starts: Array,
    mantissas: Array,
    shifts: Array,
    network: Array,
    trim: int,
    nearest: bool,
    first: int,
    stop: int,
    out: Array,
) -> None:
    rows = len(addresses)
    # The tile starts on a cache line: a vector that straddles two takes twice as long to store.
    spare = np.zeros(rows * CHUNK + 32, np.int16)
    tile = spare[(-np.int64(spare.ctypes.data) % 64) // 2 :]
    for chunk in range(first, stop):
        start, end = starts[chunk], starts[chunk + 1]
        for row in range(rows):
            _align(
                values_at(addresses[row], start, end), mantissas[row], min(shifts[chunk, row], 31), tile[row * CHUNK :]
            )
            prefetch(addresses[row], end)
        # Half a chunk of each of fifty rows fits the first-level cache.
        for half in range(0, end - start, _HALF):
            for pair in range(len(network)):
                low, high = np.uint64(network[pair, 0] * CHUNK + half), np.uint64(network[pair, 1] * CHUNK + half)
                for i in range(np.uint64(_HALF)):
                    a, b = tile[low + i], tile[high + i]
                    tile[low + i], tile[high + i] = min(a, b), max(a, b)
        sums = out[start:end]
        lowest, count = 0 if nearest else trim, rows - 2 * trim
        for row in range(lowest, lowest + count):
            kept = tile[row * CHUNK :]
            for i in range(len(sums)):
                sums[i] += kept[i]
        # The window moves up for as long as the value above it lies nearer the median than its own lowest.
        under, over = tile[(rows - 1) // 2 * CHUNK :], tile[rows // 2 * CHUNK :]
        for row in range(2 * trim if nearest else 0):
            leaving, joining = tile[row * CHUNK :], tile[(row + count) * CHUNK :]
            for i in range(len(sums)):
                sums[i] += (joining[i] - leaving[i]) * (joining[i] + leaving[i] < under[i] + over[i])


@njit(cache=True, nogil=True, inline="always")
def _align(source: Array, mantissa: np.int32, shift: int, target: Array) -> None:
    if shift >= 0:
        for i in range(len(source)):
            product = scaled(source[i], mantissa, np.int32(shift))
            target[i] = min(max(product, np.int32(-MAX_VALUE)), np.int32(MAX_VALUE))
    else:
        # A mantissa is at least 2 ** 14, so any value but zero saturates.
        for i in range(len(source)):
            target[i] = np.sign(source[i]) * MAX_VALUE
