"""Divide and conquer: outliers along the main direction of a few coordinates."""

import numpy as np
from pydantic import Field

from fedledger.aggregator.defence_method import ByzantineRobust
from fedledger.aggregator.rules.mean import Mean
from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.view import RoundView, shuffled
from fedledger.protocol.layout import Array


class Dnc(ByzantineRobust, ReweightingScreen, Mean):
    """The mean without the updates that stand out along a sample's top singular vector (Shejwalkar 2021)."""

    coordinates: int = Field(default=10_000, ge=1, description="use the size of each sample, such as 10000")
    samples: int = Field(default=1, ge=1, le=100, description="use a whole number of samples, up to 100")

    def weigh(self, view: RoundView) -> Array:
        """Drops, for each sample of coordinates, the f updates furthest along its top singular vector."""
        updates, kept = view.updates, np.ones(len(view.updates))
        hostile = self.tolerated(len(updates), (len(updates) - 1) // 2)
        for sample in range(self.samples):
            rows = updates.at(shuffled(view.seed, sample, updates.layout.parameter_size)[: self.coordinates])
            rows -= rows.mean(0)
            sizes, directions = np.linalg.eigh(rows @ rows.T)
            scores = view.settled(f"scores/{sample}", np.abs(directions[:, -1]) * (sizes[-1] > 0))
            kept[np.argsort(scores, kind="stable")[len(updates) - hostile :]] = 0
        return kept

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: 2f + 1, and three at least."""
        return max(3, 2 * (self.hostile or 0) + 1)
