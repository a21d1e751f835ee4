"""A node's vote on the model that it is given."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from fedledger.algorithms.algorithm import Learner
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.protocol.baffle import Baffle
from fedledger.protocol.layout import Array


class Voter:
    """Judges each round's model on a node's own data, for BaFFLe."""

    def __init__(self, review: Baffle, verified_store: VerifiedStore, learner: Learner) -> None:
        self._review = review
        self._verified_store = verified_store
        self._learner = learner
        self._rates: dict[int, dict[int, Array | None]] = {}

    def poisoned(self, node: int, data: Path | None, round: int) -> bool | None:
        """Whether the model looks poisoned. It is None while too few came before, or if it was accepted before."""
        verified_store, known, needed = self._verified_store, self._rates.get(node, {}), self._review.lookback + 2
        rounds = list(islice(self._accepted(verified_store.parent(round)), needed))
        if len(rounds) < needed or rounds[0] != verified_store.parent(round):
            return None
        self._rates[node] = {
            earlier: known[earlier]
            if earlier in known
            else self._learner.errors(node, data, round, verified_store.model(earlier))
            for earlier in reversed(rounds)
        }
        rates = list(self._rates[node].values())
        return None if any(rate is None for rate in rates) else self._review.suspicious(np.array(rates))

    def _accepted(self, round: int) -> Iterator[int]:
        """The rounds whose models led to this one's, newest first."""
        verified_store = self._verified_store
        while round:
            if verified_store.record(round).reports.restores(verified_store.parent(round)):
                round = verified_store.parent(round)
            else:
                yield round
            round = verified_store.parent(round)
        yield 0
