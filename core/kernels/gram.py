"""Inner products of updates, and the distances that follow from them."""

import numpy as np
from numba import njit

from fedledger.kernels.ordered import total
from fedledger.kernels.rows import values_at
from fedledger.kernels.threads import one_blas_thread, over_chunks
from fedledger.kernels.weighted_sum import scaled
from fedledger.protocol.layout import CHUNK, Array
from fedledger.protocol.update import Update, Updates

# Products of two 17-bit values sum exactly, in any order, over a block in float64 and over 5e8 in int64.
_EXTRA_BITS = 2
_CHUNKS_PER_BLOCK = 4


def squared_distances(updates: Updates) -> Array:
    """The squared distance between every two updates' parameters, as Python integers in one common unit."""
    products, tops = _products(updates)
    places = (tops - tops.min()).astype(object)
    return distances_from(products.astype(object) << (places[:, None] + places))


def inner_products(updates: Updates) -> Array:
    """The Gram matrix of the updates' parameters, each entry rounded once to a float."""
    products, tops = _products(updates)
    gram: Array = np.ldexp(products.astype(np.float64), tops[:, None] + tops - 2 * _EXTRA_BITS)
    return gram


def distances_from(gram: Array) -> Array:
    """The squared distances that follow from a Gram matrix."""
    distances: Array = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    return distances


def products_with(updates: Updates, other: Update) -> Array:
    """The inner product of each update's parameters with another's. Chunks are exact, and are added in order."""
    layout, count = updates.layout, updates.layout.parameter_chunks
    sums = np.zeros((len(updates), count))
    over_chunks(
        lambda first, stop: _dot(updates.addresses, other.values, layout.starts, first, stop, sums),
        range(count),
        updates,
    )
    return total(np.ldexp(sums, updates.exponents[:, :count].astype(np.int32) + other.exponents[:count]))


def products_and_square(updates: Updates, vector: Array) -> tuple[Array, Array]:
    """A vector's product with each update's parameters, and with itself, once it is rounded like an update."""
    rounded = Update.of_parameters(updates.layout, vector)
    return products_with(updates, rounded), products_with(Updates.stack(updates.layout, {0: rounded}), rounded)


def _products(updates: Updates) -> tuple[Array, Array]:
    """The integer Gram matrix, and each update's largest exponent. Updates keep 17 bits below their largest value."""
    layout = updates.layout
    exponents = updates.exponents[:, : layout.parameter_chunks].astype(np.int32)
    tops = exponents.max(axis=1)
    shifts = np.minimum(tops[:, None] - exponents, 31).astype(np.int32)

    def work(first: int, stop: int) -> Array:
        products = np.zeros((len(updates), len(updates)), np.int64)
        buffer = np.empty((len(updates), _CHUNKS_PER_BLOCK * CHUNK))
        for start in range(first, stop, _CHUNKS_PER_BLOCK):
            width = _align(
                updates.addresses, layout.starts, shifts, start, min(start + _CHUNKS_PER_BLOCK, stop), buffer
            )
            block = buffer[:, :width]
            products += (block @ block.T).astype(np.int64)
        return products

    with one_blas_thread():
        parts = over_chunks(work, range(layout.parameter_chunks), updates)
    return np.sum(parts, axis=0), tops


@njit(cache=True, nogil=True)
def _dot(addresses: Array, other: Array, starts: Array, first: int, stop: int, sums: Array) -> None:
    for row in range(len(addresses)):
        for chunk in range(first, stop):
            own, theirs = values_at(addresses[row], starts[chunk], starts[chunk + 1]), other[starts[chunk] :]
            found = np.int64(0)
            for i in range(len(own)):
                found += np.int32(own[i] * theirs[i])
            sums[row, chunk] = found


@njit(cache=True, nogil=True)
def _align(addresses: Array, starts: Array, shifts: Array, first: int, stop: int, block: Array) -> int:
    origin = starts[first]
    for row in range(len(addresses)):
        for chunk in range(first, stop):
            source = values_at(addresses[row], starts[chunk], starts[chunk + 1])
            target, shift = block[row, starts[chunk] - origin :], shifts[row, chunk]
            for i in range(len(source)):
                target[i] = scaled(source[i], np.int32(1 << _EXTRA_BITS), shift)
    return int(starts[stop] - origin)
