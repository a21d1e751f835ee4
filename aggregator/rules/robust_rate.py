"""The robust learning rate."""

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

    def change(self, view: RoundView, recipe: AggregationPlan) -> Array:
        count, mean = len(recipe.counted), weighted_mean(view.updates, recipe)
        votes = np.abs(sign_vote(view.updates, [min(weight, 1) for weight in recipe.weights]))
        return np.where(votes >= min(count, self.threshold or math.ceil(2 * count / 5)), mean, -mean)

    def fewest_nodes(self) -> int:
        return self.threshold or 3
