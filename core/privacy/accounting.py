"""Privacy accounting by Renyi divergence, with the conversion of Canonne, Kamath and Steinke (2020).

Participation is public, so nothing is claimed from sampling nodes: each pays in full for every round that it joins.
Two inputs are adjacent when one node's updates, or under local privacy one record's gradients, are replaced by zeros.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedledger.config.schema import Privacy, Terms
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array

MICRO = 10**6
# Keeps the sampler's squares inside 64 bits, and leaves each update at least 14 bits on the grid.
GRID_BITS = 22
RATE_BITS = 10
_ORDERS = 1 + np.geomspace(1e-4, 1e6, 4000)
_LOCAL_ORDERS = np.concatenate([np.arange(11, 110) / 10, np.unique(np.geomspace(11, 2**15, 80).round())])


def epsilon_of(renyi: Array, orders: Array, delta: float) -> float:
    """Converts Renyi divergences to the epsilon of an (epsilon, delta) guarantee, at the order that gives the least."""
    return max(0.0, float((renyi + _conversion(orders, delta)).min()))


def epsilon(multiplier: float, turns: int, delta: float) -> float:
    """Returns the epsilon of some turns of the discrete Gaussian. The formula for continuous noise is no proof."""
    return epsilon_of(turns * _ORDERS / (2 * multiplier**2), _ORDERS, delta) if turns else 0.0


def calibrate_noise_multiplier(enough: Callable[[float], bool], bits: int) -> float:
    """The least noise multiplier that is `enough`, rounded up to a multiple of `2 ** -bits`."""
    return math.ldexp(bisect.bisect_left(range(2 ** (bits + 24)), True, 1, key=lambda n: enough(n / 2**bits)), -bits)


class CentralDpMechanism(Document):
    """Central privacy. `clip` and `sigma` count steps of `2 ** exponent`, the grid on which updates are summed.

    The noisy sum is divided by `divisor / 2 ** RATE_BITS`.
    """

    exponent: int
    clip: int
    sigma: int
    divisor: int
    turns: int
    delta: float

    @classmethod
    def for_terms(cls, terms: Terms, parameters: Array) -> Self | None:
        """The least noise that keeps the most-used node within the budget. `parameters` are the starting model's."""
        privacy = terms.privacy
        if privacy is None or privacy.mode != "central":
            return None
        turns = _turns(terms)
        multiplier = calibrate_noise_multiplier(
            lambda sigma: epsilon(sigma, turns, privacy.delta) <= _budget(privacy), 30
        )
        clip_norm = privacy.clip_norm or default_clip_norm(terms, multiplier, parameters) / privacy.server_rate
        exponent = math.frexp(clip_norm * max(1.0, multiplier))[1] - GRID_BITS
        clip = math.floor(math.ldexp(clip_norm, -exponent))
        return cls(
            exponent=exponent,
            clip=clip,
            sigma=math.ceil(clip * multiplier),
            divisor=round((terms.round_size << RATE_BITS) / privacy.server_rate),
            turns=turns,
            delta=privacy.delta,
        )

    def spent(self, turns: int) -> int:
        """Epsilon in millionths, rounded up, for a node that has joined this many rounds."""
        return math.ceil(epsilon(self.sigma / self.clip, turns, self.delta) * MICRO)


@dataclass(frozen=True)
class LocalDpBudget:
    """Local privacy. Each of a node's `turns` may cost `per_turn` at one Renyi order, which all nodes share.

    So the epsilon on chain holds for every node, whatever the size of its data, and even if that size changes.
    """

    order: float
    per_turn: float
    turns: int
    delta: float

    @classmethod
    def for_terms(cls, terms: Terms) -> Self | None:
        """Returns the terms' local budget, if they have one.

        At the order that asks the least noise of a node that uses all of its records in every step.
        """
        privacy = terms.privacy
        if privacy is None or privacy.mode != "local":
            return None
        room = _budget(privacy) - 1e-9 - _conversion(_LOCAL_ORDERS, privacy.delta)
        best = (room / _LOCAL_ORDERS).argmax()
        return cls(float(_LOCAL_ORDERS[best]), float(room[best]) / _turns(terms), _turns(terms), privacy.delta)

    def spent(self, turns: int) -> int:
        """Returns epsilon in millionths, rounded up, for a node that has taken this many turns."""
        found = epsilon_of(np.array([turns * self.per_turn]), np.array([self.order]), self.delta)
        return math.ceil(found * MICRO) if turns else 0


def _conversion(orders: Array, delta: float) -> Array:
    extra: Array = np.log1p(-1 / orders) - (math.log(delta) + np.log(orders)) / (orders - 1)
    return extra


def _turns(terms: Terms) -> int:
    return -(-terms.rounds * terms.round_size // terms.nodes)


def _budget(privacy: Privacy) -> float:
    return math.floor(privacy.epsilon * MICRO) / MICRO


def default_clip_norm(terms: Terms, multiplier: float, parameters: Array) -> float:
    """Chooses central privacy's clip norm.

    The largest at which the whole run's noise is twice a typical weight, up to a tenth of the weights' norm.

    It follows from the terms and the starting model alone, so it costs no privacy.
    """
    typical = float(np.clip(1.2 * np.median(np.abs(parameters)), 0.01, 0.1))
    return typical * min(2 * terms.round_size / multiplier / math.sqrt(terms.rounds), math.sqrt(len(parameters)) / 10)
