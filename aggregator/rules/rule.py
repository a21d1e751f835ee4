"""The interface of an aggregation rule."""

from typing import ClassVar

from fedledger.aggregator.defence_method import DefenceMethod
from fedledger.aggregator.view import RoundView
from fedledger.kernels.clipping import UNCLIPPED
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import AggregationPlan, Kernel, ScreenScores
from fedledger.protocol.update import Updates


class Rule(DefenceMethod):
    """An aggregation rule: it turns updates and their weights into a plan for an exact kernel.

    The contract holds each round to the rule's `kernel`. Every machine must get the same bits from it.
    """

    kernel: ClassVar[Kernel] = Kernel.WEIGHTED_SUM
    takes_weights: ClassVar[bool] = False

    def plan(self, updates: Updates, weights: list[int], measured: ScreenScores | None) -> AggregationPlan:
        """The plan for all of a round's updates. `measured` holds the rule's own scores, if it is a screen too."""
        rows = [row for row, weight in enumerate(weights) if weight]
        plan = self.plan_counted(updates.rows(rows), [weights[row] for row in rows])

        def spread(values: list[int]) -> list[int]:
            by_row = dict(zip(rows, values, strict=True))
            return [by_row.get(row, 0) for row in range(len(updates))]

        return plan.model_copy(update={"weights": spread(plan.weights), "clips": spread(plan.clips)})

    def plan_counted(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """The plan for the updates that the screens left a weight."""
        return AggregationPlan(kernel=self.kernel, weights=weights, clips=[UNCLIPPED] * len(updates))

    def change(self, view: RoundView, plan: AggregationPlan) -> Array:
        """The change to the parameters, for a rule whose kernel is `CUSTOM`."""
        raise NotImplementedError
