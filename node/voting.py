"""A node's vote on the model that it is given."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from fedledger.contracts.archive import Archive
from fedledger.layout import Array
from fedledger.learning.training import Trainer
from fedledger.review import Baffle


class Voter:
    def __init__(self, review: Baffle, archive: Archive, trainer: Trainer) -> None:
        self._review = review
        self._archive = archive
        self._trainer = trainer
        self._rates: dict[int, dict[int, Array | None]] = {}

    def poisoned(self, node: int, data: Path | None, round: int) -> bool | None:
        """None while there are too few models to compare with, and for a model that was accepted before."""
        archive, known, needed = self._archive, self._rates.get(node, {}), self._review.lookback + 2
        rounds = list(islice(self._accepted(archive.parent(round)), needed))
        if len(rounds) < needed or rounds[0] != archive.parent(round):
            return None
        self._rates[node] = {
            it: known[it] if it in known else self._trainer.errors(node, data, round, archive.model(it))
            for it in reversed(rounds)
        }
        rates = list(self._rates[node].values())
        return None if any(it is None for it in rates) else self._review.suspicious(np.array(rates))

    def _accepted(self, round: int) -> Iterator[int]:
        """The rounds whose models led to this one's, newest first."""
        archive = self._archive
        while round:
            if archive.record(round).reports.restores(archive.parent(round)):
                round = archive.parent(round)
            else:
                yield round
            round = archive.parent(round)
        yield 0
