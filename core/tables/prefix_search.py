"""Finds where a column's values lie, from pooled counts alone.

Each value has a 64-bit key: for a number one that keeps its order, and for a category its hash. The search counts
the keys by their first four bits, then divides those ranges that the caller chooses by the next four, and so on.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from fedledger.errors import Malformed
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.messages import STEP_BYTES, array_in
from fedledger.tables.pooling import PooledSum
from fedledger.tables.reading.table import Column, TextColumn

_STEP_BITS = 4
_PARTS = 2**_STEP_BITS
_RANGES_A_STEP = STEP_BYTES // (8 * _PARTS)
_TOP_BIT = np.uint64(2**63)


@dataclass(frozen=True)
class KeyRanges:
    """Disjoint ranges of keys in order, none of them empty. Those marked `finest` came from the last division."""

    starts: Array
    counts: Array
    finest: Array


# Marks the ranges that are to be divided. Only the finest can be.
Chooser = Callable[[KeyRanges], Array]


def search(pooled: PooledSum, choosers: Mapping[int, Chooser], key_bits: int) -> dict[int, KeyRanges]:
    """Searches several columns at once, by index. With 32 `key_bits`, numbers are taken as float32."""
    whole = KeyRanges(np.zeros(1, np.uint64), np.zeros(1, np.int64), np.ones(1, bool))
    found = dict.fromkeys(choosers, whole)
    chosen = dict.fromkeys(choosers, whole.finest)
    for known_bits in range(0, key_bits, _STEP_BITS):
        starts = {column: found[column].starts[chosen[column]] for column in found}
        counts = _count_parts(pooled, starts, known_bits, key_bits)
        for column, ranges in found.items():
            found[column] = _divided(ranges, chosen[column], counts[column], known_bits)
            chosen[column] = choosers[column](found[column]) & found[column].finest
    return found


def numbers_at(keys: Array, key_bits: int) -> Array:
    """Returns the numbers that keys stand for."""
    bits = np.where(keys & _TOP_BIT, keys ^ _TOP_BIT, ~keys)
    if key_bits == 32:
        return (bits >> np.uint64(32)).astype(np.uint32).view(np.float32).astype(np.float64)
    return bits.view(np.float64)


def category_key(category: str) -> int:
    """Returns a category's key, which has 32 significant bits."""
    return int.from_bytes(hashlib.sha256(category.encode()).digest()[:4]) << 32


class KeyCounter:
    """A site's half of the search."""

    def __init__(self, columns: list[Column]) -> None:
        self._columns = columns
        self._sorted: dict[tuple[int, int], Array] = {}

    def count(self, request: Weights) -> Array:
        """Returns how many keys lie in each part of each requested range."""
        columns = array_in(request, "columns", np.int64, None)
        starts = array_in(request, "starts", np.uint64, len(columns))
        known_bits, key_bits = array_in(request, "bits", np.int64, 2).tolist()
        if not 0 <= known_bits <= key_bits - _STEP_BITS or key_bits not in (32, 64):
            raise Malformed("the search asks for more bits than a key has")
        counts = np.zeros((len(starts), _PARTS), np.int64)
        width = np.uint64(2 ** (64 - known_bits - _STEP_BITS) - 1)
        for column in np.unique(columns).tolist():
            keys, parts = self._keys(column, key_bits), _parts_of(starts[columns == column], known_bits)
            counts[columns == column] = keys.searchsorted(parts + width, "right") - keys.searchsorted(parts, "left")
        return counts

    def _keys(self, index: int, key_bits: int) -> Array:
        if (index, key_bits) not in self._sorted:
            self._sorted[index, key_bits] = np.sort(_keys_of(self._columns[index], key_bits))
        return self._sorted[index, key_bits]


def _keys_of(column: Column, key_bits: int) -> Array:
    if isinstance(column, TextColumn):
        keys: Array = np.array([category_key(value) for value in column.values], np.uint64)
        return keys.take(column.codes[column.codes >= 0])
    numbers = column[~np.isnan(column)]
    if key_bits == 32:
        bits = (numbers.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64) << np.uint64(32)
    else:
        bits = numbers.view(np.uint64)
    return np.where(bits & _TOP_BIT, ~bits, bits | _TOP_BIT)


def _parts_of(starts: Array, known_bits: int) -> Array:
    parts: Array = starts[:, None] + (np.arange(_PARTS, dtype=np.uint64) << np.uint64(64 - known_bits - _STEP_BITS))
    return parts


def _count_parts(pooled: PooledSum, starts: dict[int, Array], known_bits: int, key_bits: int) -> dict[int, Array]:
    columns = np.repeat(np.array(list(starts), np.int64), [len(own) for own in starts.values()])
    all_starts = np.concatenate([np.zeros(0, np.uint64), *starts.values()])
    counts = np.zeros((len(columns), _PARTS), np.int64)
    for first in range(0, len(columns), _RANGES_A_STEP):
        piece = slice(first, first + _RANGES_A_STEP)
        request = {"columns": columns[piece], "starts": all_starts[piece], "bits": np.array([known_bits, key_bits])}
        counts[piece] = pooled("key-counts", request, counts[piece].size).reshape(-1, _PARTS)
    if (counts < 0).any():
        raise Malformed("the sites' counts add up to a negative number")
    return {column: counts[columns == column] for column in starts}


def _divided(ranges: KeyRanges, chosen: Array, part_counts: Array, known_bits: int) -> KeyRanges:
    if known_bits and not np.array_equal(part_counts.sum(axis=1), ranges.counts[chosen]):
        raise Malformed("the sites' counts contradict their earlier ones")
    filled = part_counts > 0
    starts = np.concatenate([ranges.starts[~chosen], _parts_of(ranges.starts[chosen], known_bits)[filled]])
    counts = np.concatenate([ranges.counts[~chosen], part_counts[filled]])
    order = np.argsort(starts)
    return KeyRanges(starts[order], counts[order], order >= np.count_nonzero(~chosen))
