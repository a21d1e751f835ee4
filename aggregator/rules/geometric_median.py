"""The geometric median, by Weiszfeld's steps on the updates' inner products."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.kernels.clipping import as_clip
from fedledger.kernels.gram import inner_products
from fedledger.kernels.ordered import total
from fedledger.protocol.round_record import MAX_WEIGHT, AggregationPlan
from fedledger.protocol.update import Updates


class GeometricMedian(Rule):
    """The point with the least summed distance to the updates, reached from zero (Pillutla 2022).

    That point is a weighted mean, so the contract can prove it.
    """

    takes_weights: ClassVar[bool] = True

    steps: int = Field(default=10, ge=1, le=1000, description="use a whole number of steps, up to 1000")
    smoothing: float = Field(default=1e-6, ge=1e-30, description="use the least distance that counts, such as 1e-6")

    def plan_counted(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """Runs Weiszfeld's steps, and gives their last shares as weights and clip factors."""
        gram, shares = inner_products(updates), np.zeros(len(updates))
        for _ in range(self.steps):
            along = total(gram * shares)
            distances = np.sqrt(np.maximum(gram.diagonal() - 2 * along + total(along * shares), 0))
            shares = weights / np.maximum(distances, self.smoothing)
            shares /= total(shares)
        # A far update's share is too small for a weight alone, so its clip factor takes what rounding up added.
        wanted = shares / shares.max() * MAX_WEIGHT
        whole = np.maximum(np.ceil(wanted), 1)
        return AggregationPlan(
            kernel=self.kernel, weights=whole.astype(int).tolist(), clips=list(map(as_clip, wanted / whole))
        )

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: three, since any point between two updates is a median of them."""
        return 3
