"""Centered clipping, around the last round's aggregate."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.view import RoundView
from fedledger.kernels.aggregate import linear_combination
from fedledger.kernels.clipping import length, squared_norms
from fedledger.kernels.gram import products_and_square
from fedledger.kernels.ordered import total
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import AggregationPlan, Kernel


class CenteredClipping(Rule):
    """The last aggregate, plus the mean of each update's difference from it, clipped (Karimireddy 2021)."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM
    takes_weights: ClassVar[bool] = True

    radius: float | None = Field(default=None, gt=0, description="use an L2 norm, or leave it out for the median one")
    steps: int = Field(default=1, ge=1, le=100, description="use a whole number of steps, up to 100")

    def change(self, view: RoundView, plan: AggregationPlan) -> Array:
        """Moves the last aggregate towards the updates, each by at most the radius."""
        updates, layout = view.updates, view.updates.layout
        centre: Array = view.state.get("centre", np.zeros(layout.parameter_size, np.float32))
        norms = np.array(list(map(length, squared_norms(updates))))
        for _ in range(self.steps):
            along, own = products_and_square(updates, centre)
            distances = np.sqrt(np.maximum(norms * norms - 2 * along + own, 1e-200))
            radius = self.radius or np.median(distances[plan.counted])
            shares = np.minimum(1, radius / distances) * plan.weights / sum(plan.weights)
            centre = (linear_combination(updates, shares) + (1 - total(shares)) * centre).astype(np.float32)
        view.state["centre"] = centre
        return centre
