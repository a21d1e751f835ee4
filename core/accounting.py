"""Privacy accounting for the discrete Gaussian (Canonne, Kamath and Steinke 2020).

Participation is public, so nothing is claimed from sampling: a node pays in full for each round it joins.
Two inputs are adjacent when one node's updates are replaced by zeros, so the sensitivity is the clip norm.
"""

import bisect
import math
from typing import Self

import numpy as np

from fedledger.config import Terms
from fedledger.document import Document

MICRO = 10**6
# Keeps the sampler's squares inside 64 bits, and leaves each update at least 14 bits on the grid.
GRID_BITS = 22
_ORDERS = 1 + np.geomspace(1e-4, 1e6, 4000)


def epsilon(multiplier: float, turns: int, delta: float) -> float:
    """The Renyi bound at the best order. The exact formula for continuous noise is no proof here."""
    if turns == 0:
        return 0.0
    renyi = turns * _ORDERS / (2 * multiplier**2)
    bounds = renyi + np.log1p(-1 / _ORDERS) - (math.log(delta) + np.log(_ORDERS)) / (_ORDERS - 1)
    return max(0.0, float(bounds.min()))


class Mechanism(Document):
    """`clip` and `sigma` count steps of `2 ** exponent`, the grid on which updates are summed and noised."""

    exponent: int
    clip: int
    sigma: int
    divisor: int
    turns: int
    delta: float

    @classmethod
    def for_terms(cls, terms: Terms) -> Self | None:
        """The least noise that keeps the most-used node within the budget."""
        if (privacy := terms.privacy) is None:
            return None
        turns = -(-terms.rounds * terms.round_size // terms.nodes)
        budget = math.floor(privacy.epsilon * MICRO) / MICRO
        steps = 2**30
        multiplier = (
            bisect.bisect_left(
                range(2**60), True, lo=1, key=lambda n: epsilon(n / steps, turns, privacy.delta) <= budget
            )
            / steps
        )
        exponent = math.frexp(privacy.clip_norm * max(1.0, multiplier))[1] - GRID_BITS
        clip = math.floor(math.ldexp(privacy.clip_norm, -exponent))
        return cls(
            exponent=exponent,
            clip=clip,
            sigma=math.ceil(clip * multiplier),
            divisor=terms.round_size,
            turns=turns,
            delta=privacy.delta,
        )

    def spent(self, turns: int) -> int:
        """Epsilon in millionths, rounded up, for a node that has joined this many rounds."""
        return math.ceil(epsilon(self.sigma / self.clip, turns, self.delta) * MICRO)
