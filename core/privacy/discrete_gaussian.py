"""Discrete Gaussian noise by the exact sampler of Canonne, Kamath and Steinke (2020), on a ChaCha20 stream.

No float is involved, so one seed gives the same noise on every machine.
"""

import numpy as np

from fedledger.crypto.csprng import Csprng
from fedledger.protocol.layout import Array

_BATCH = 2**16


def discrete_gaussian(seed: bytes, sigma: int, count: int) -> Array:
    """`count` integers, each with probability proportional to `exp(-x ** 2 / (2 * sigma ** 2))`."""
    coins = _ExactSampler(seed)
    noise, filled = np.empty(count, np.int64), 0
    while filled < count:
        candidates = coins.laplace(sigma, min(_BATCH, 3 * (count - filled)))
        kept = candidates[coins.exp_minus((np.abs(candidates) - sigma) ** 2, 2 * sigma**2)][: count - filled]
        noise[filled : filled + len(kept)] = kept
        filled += len(kept)
    return noise


class _ExactSampler:
    def __init__(self, seed: bytes) -> None:
        self._stream = Csprng(seed)

    def below(self, bound: int, count: int) -> Array:
        words = self._stream.words(count)
        share = np.uint64((2**64 - 1) // bound)
        draws: Array = (words // share).astype(np.int64)
        over = np.flatnonzero(draws >= bound)
        if over.size:
            draws[over] = self.below(bound, over.size)
        return draws

    def exp_minus(self, numerators: Array, denominator: int) -> Array:
        """Coins that show True with probability `exp(-numerator / denominator)`."""
        wholes, rests = np.divmod(numerators, denominator)
        heads = self._exp_minus_fraction(rests, denominator)
        tested = np.flatnonzero(heads & (wholes > 0))
        heads[tested] = self._geometric(tested.size) >= wholes[tested]
        return heads

    def laplace(self, scale: int, tries: int) -> Array:
        rests = self.below(scale, tries)
        rests = rests[self._exp_minus_fraction(rests, scale)]
        sizes = rests + scale * self._geometric(len(rests))
        negative = self.below(2, len(sizes)) == 1
        draws: Array = np.where(negative, -sizes, sizes)[~negative | (sizes > 0)]
        return draws

    def _exp_minus_fraction(self, numerators: Array, denominator: int) -> Array:
        heads = np.ones(len(numerators), bool)
        alive, step = np.arange(len(numerators)), 1
        while alive.size:
            alive = alive[self.below(denominator * step, alive.size) < numerators[alive]]
            heads[alive] = step % 2 == 0
            step += 1
        return heads

    def _geometric(self, count: int) -> Array:
        """How many coins of probability 1/e in a row show True."""
        runs, alive = np.zeros(count, np.int64), np.arange(count)
        while alive.size:
            alive = alive[self._exp_minus_fraction(np.ones(alive.size, np.int64), 1)]
            runs[alive] += 1
        return runs
