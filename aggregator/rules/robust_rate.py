"""The robust learning rate, a defence against backdoors."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.view import RoundView
from fedledger.kernels.aggregate import weighted_mean
from fedledger.kernels.sign_vote import sign_vote
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import AggregationPlan, Kernel


class RobustRate(Rule):
    """The mean, reversed in each coordinate where too few more updates agree than disagree (Ozdayi 2021)."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM
    takes_weights: ClassVar[bool] = True

    threshold: int | None = Field(default=None, ge=1, description="use a number of votes, over the hostile nodes")

    def change(self, view: RoundView, plan: AggregationPlan) -> Array:
        """The weighted mean, negated in each coordinate whose sign vote is under the threshold."""
        count, mean = len(plan.counted), weighted_mean(view.updates, plan)
        votes = np.abs(sign_vote(view.updates, [min(weight, 1) for weight in plan.weights]))
        return np.where(votes >= min(count, self.threshold or math.ceil(2 * count / 5)), mean, -mean)

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: enough to reach the threshold."""
        return self.threshold or 3
