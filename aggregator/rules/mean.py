"""The weighted mean, plain or with norms clipped."""

from fractions import Fraction
from statistics import median_low

from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.exact.clipping import UNCLIPPED, clip_factor, squared_norms
from fedledger.record import Kernel, Recipe
from fedledger.update import Updates


class Mean(Rule):
    """The plain mean (McMahan 2017)."""

    def recipe(self, updates: Updates, weights: list[int]) -> Recipe:
        return Recipe(kernel=Kernel.WEIGHTED_SUM, weights=weights, clips=[UNCLIPPED] * len(updates))


class ClippedMean(Rule):
    """The mean, with norms clipped to a multiple of their median (after Sun 2019).

    At the median itself, uneven honest sites lose accuracy.
    """

    multiple: float = Field(default=3.0, ge=0.01, le=1e6, description="use a multiple of the median norm, as 3.0")

    def recipe(self, updates: Updates, weights: list[int]) -> Recipe:
        norms = squared_norms(updates)
        limit = max(1, int(Fraction(self.multiple) ** 2 * median_low([norm for norm in norms if norm] or [0])))
        return Recipe(kernel=Kernel.WEIGHTED_SUM, weights=weights, clips=[clip_factor(norm, limit) for norm in norms])
