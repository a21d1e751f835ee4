"""Each coordinate's weighted vote on its sign."""

from collections.abc import Sequence

import numpy as np

from fedledger.protocol.layout import Array
from fedledger.protocol.update import Updates


def sign_vote(updates: Updates, weights: Sequence[int]) -> Array:
    """For each parameter, the weight of the updates that raise it less that of those that lower it."""
    votes = np.zeros(updates.layout.parameter_size, np.int32)
    for values, weight in zip(updates.vectors, weights, strict=True):
        votes += np.sign(values[: len(votes)]) * np.int32(weight)
    return votes
