"""FedAvg's weighted mean, plain or with norms clipped."""

from fractions import Fraction
from typing import ClassVar

from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.kernels.clipping import clip_factors, median_squared_norm, squared_norms
from fedledger.protocol.round_record import AggregationPlan
from fedledger.protocol.update import Updates


class Mean(Rule):
    """FedAvg's plain mean (McMahan 2017)."""

    # `Rule.plan` asks for a weighted sum, which `kernels.aggregate.combine` computes.
    takes_weights: ClassVar[bool] = True


class ClippedMean(Mean):
    """The mean, with norms clipped to a multiple of their median (after Sun 2019).

    At the median itself, uneven honest sites lose accuracy.
    """

    multiple: float = Field(default=3.0, ge=0.01, le=1e6, description="use a multiple of the median norm, as 3.0")

    def plan_counted(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """Clips each update to `multiple` times the median norm."""
        norms = squared_norms(updates)
        clips = clip_factors(norms, Fraction(self.multiple) ** 2 * median_squared_norm(norms))
        return AggregationPlan(kernel=self.kernel, weights=weights, clips=clips)
