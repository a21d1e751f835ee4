"""Sums over all sites' rows, as the algorithms ask for them.

An algorithm has two halves. Its coordinator is a pure function of a `PooledSum`, which the aggregator backs by masked
replies, an auditor by their transcript, and a site that holds a column alone by its own rows. Its site half is a set
of `Answer`s, each of which turns a request into one site's integers.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from fedledger.protocol.layout import Array, Weights

Answer = Callable[[Weights], Array]


class PooledSum(Protocol):
    """Asks every site the same question."""

    def __call__(self, question: str, request: Weights, size: int, /) -> Array:
        """Returns the sum of the sites' answers, as `size` int64 values."""


def local_sum(sites: Sequence[Mapping[str, Answer]]) -> PooledSum:
    """Returns the pooled sum of sites whose rows the caller holds."""

    def pooled(question: str, request: Weights, size: int) -> Array:
        total = np.zeros(size, np.int64)
        for answers in sites:
            total += answers[question](request).reshape(-1)
        return total

    return pooled
