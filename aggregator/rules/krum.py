"""Krum and Multi-Krum: Byzantine-robust selection by distance to the n - f - 2 nearest others."""

from pydantic import Field

from fedledger.aggregator.defence_method import ByzantineRobust
from fedledger.aggregator.rules.rule import Rule
from fedledger.kernels.clipping import UNCLIPPED
from fedledger.kernels.gram import squared_distances
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import AggregationPlan, Kernel
from fedledger.protocol.update import Updates


class Krum(ByzantineRobust, Rule):
    """The one update that lies closest to its neighbours (Blanchard 2017)."""

    def plan_counted(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """Keeps the updates with the lowest Krum scores. Ties go to the lower index."""
        count = len(updates)
        hostile = self.tolerated(count, (count - 3) // 2)
        scores = krum_scores(squared_distances(updates), hostile)
        chosen = set(sorted(range(count), key=scores.__getitem__)[: self._kept(count, hostile)])
        kept = [weight if row in chosen else 0 for row, weight in enumerate(weights)]
        return AggregationPlan(kernel=Kernel.WEIGHTED_SUM, weights=kept, clips=[UNCLIPPED] * count)

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: 2f + 3."""
        return 2 * (self.hostile or 0) + 3

    def _kept(self, count: int, hostile: int) -> int:
        return 1


class MultiKrum(Krum):
    """The mean of the updates that lie closest to their neighbours (Blanchard 2017)."""

    keep: int | None = Field(default=None, ge=1, description="use a whole number of updates, 1 or more")

    def _kept(self, count: int, hostile: int) -> int:
        return min(self.keep or count, count - hostile)


def krum_scores(distances: Array, hostile: int) -> list[int]:
    """Each update's summed squared distance to its n - f - 2 nearest others."""
    # The nearest is always the update itself, at distance zero.
    return [sum(sorted(row)[: max(2, len(row) - hostile - 1)]) for row in distances.tolist()]
