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

    def recipe(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        count, norms = len(updates), squared_norms(updates)
        hostile = self.tolerated(count, (count - 1) // 2)
        limit = sorted(norms)[count - 1 - 2 * hostile * (count - hostile) // count]
        return AggregationPlan(
            kernel=self.kernel, weights=[1] * count, clips=clip_factors(norms, limit), parameter=hostile
        )

    def change(self, view: RoundView, recipe: AggregationPlan) -> Array:
        updates, hostile = view.updates.rows(recipe.counted), recipe.parameter
        factors, kept = np.array([as_share(recipe.clips[row]) for row in recipe.counted]), len(updates) - hostile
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
        return 2 * (1 if self.hostile is None else self.hostile) + 1
