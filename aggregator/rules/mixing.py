"""Adaptive clipping, nearest-neighbour mixing and a trimmed mean, in that order."""

from functools import lru_cache
from typing import ClassVar

import numpy as np

from fedledger.aggregator.defence_method import ByzantineRobust
from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.view import RoundView
from fedledger.kernels.aggregate import linear_combination, trimmed_mean
from fedledger.kernels.clipping import as_share, clip_factors, squared_norms
from fedledger.kernels.gram import distances_from, inner_products
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import AggregationPlan, Kernel
from fedledger.protocol.update import Update, Updates


class Mixing(ByzantineRobust, Rule):
    """NNM with ARC: a trimmed mean of each clipped update's n - f nearest, averaged (Allouah 2023, 2025)."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM

    def plan_counted(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """Clips the longest updates to the length of the longest of the rest (ARC)."""
        count, norms = len(updates), squared_norms(updates)
        hostile = self.tolerated(count, (count - 1) // 2)
        limit = sorted(norms)[count - 1 - 2 * hostile * (count - hostile) // count]
        return AggregationPlan(
            kernel=self.kernel, weights=[1] * count, clips=clip_factors(norms, limit), parameter=hostile
        )

    def change(self, view: RoundView, plan: AggregationPlan) -> Array:
        """Replaces each clipped update by the mean of its n - f nearest, and takes the trimmed mean of those."""
        updates, hostile = view.updates.rows(plan.counted), plan.parameter
        factors, kept = np.array([as_share(plan.clips[row]) for row in plan.counted]), len(updates) - hostile
        distances = distances_from(inner_products(updates) * factors[:, None] * factors)
        nearest = [tuple(sorted(row[:kept])) for row in np.argsort(distances, kind="stable").tolist()]

        # Honest updates mostly have the same neighbours.
        @lru_cache(maxsize=1)
        def mean_of(rows: tuple[int, ...]) -> Update:
            shares = np.isin(range(len(updates)), rows) * factors / kept
            return Update.of_parameters(updates.layout, linear_combination(updates, shares))

        nearest.sort()
        return trimmed_mean(
            Updates.gather(updates.layout, range(len(updates)), lambda row: mean_of(nearest[row])), hostile
        )

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: 2f + 1."""
        return 2 * (1 if self.hostile is None else self.hostile) + 1
