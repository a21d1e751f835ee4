"""Bulyan: Krum's picks, and then each coordinate's values nearest their median."""

from typing import ClassVar

import numpy as np

from fedledger.aggregator.defence_method import ByzantineRobust
from fedledger.aggregator.rules.krum import krum_scores
from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.view import RoundView
from fedledger.kernels.aggregate import trimmed_mean
from fedledger.kernels.clipping import UNCLIPPED
from fedledger.kernels.gram import squared_distances
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import AggregationPlan, Kernel
from fedledger.protocol.update import Updates


class Bulyan(ByzantineRobust, Rule):
    """Krum picks n - 2f updates, and each coordinate averages the n - 4f nearest their median (El Mhamdi 2018)."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM

    def plan_counted(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """Picks n - 2f updates by Krum, one at a time."""
        count, distances = len(updates), squared_distances(updates)
        hostile, pool = self.tolerated(count, (count - 3) // 4), list(range(count))
        while len(pool) > 2 * hostile:
            scores = krum_scores(distances[np.ix_(pool, pool)], hostile)
            del pool[scores.index(min(scores))]
        picked = [int(row not in pool) for row in range(count)]
        return AggregationPlan(kernel=self.kernel, weights=picked, clips=[UNCLIPPED] * count, parameter=hostile)

    def change(self, view: RoundView, plan: AggregationPlan) -> Array:
        """Averages, in each coordinate, the picked values that lie nearest their median."""
        return trimmed_mean(view.updates.rows(plan.counted), plan.parameter, nearest=True)

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: 4f + 3."""
        return 4 * (1 if self.hostile is None else self.hostile) + 3
