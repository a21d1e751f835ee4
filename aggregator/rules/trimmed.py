"""The coordinate-wise trimmed mean and median. Every update that has any weight counts alike."""

from typing import ClassVar

from fedledger.aggregator.defence_method import ByzantineRobust
from fedledger.aggregator.rules.rule import Rule
from fedledger.kernels.clipping import UNCLIPPED
from fedledger.protocol.round_record import AggregationPlan, Kernel
from fedledger.protocol.update import Updates


class TrimmedMean(ByzantineRobust, Rule):
    """Each coordinate's mean without its `hostile` lowest and highest values (Yin 2018)."""

    kernel: ClassVar[Kernel] = Kernel.TRIMMED_SUM

    def plan_counted(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """Trims f values from each end of each coordinate."""
        return _trimmed(len(updates), self.tolerated(len(updates), (len(updates) - 1) // 2))

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: 2f + 1."""
        return 2 * (self.hostile or 0) + 1


class Median(Rule):
    """Each coordinate's median; of an even number, the mean of the middle two (Yin 2018)."""

    kernel: ClassVar[Kernel] = Kernel.TRIMMED_SUM

    def plan_counted(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """Trims all but the middle one or two values of each coordinate."""
        return _trimmed(len(updates), (len(updates) - 1) // 2)


def _trimmed(count: int, trim: int) -> AggregationPlan:
    return AggregationPlan(kernel=Kernel.TRIMMED_SUM, weights=[1] * count, clips=[UNCLIPPED] * count, parameter=trim)
