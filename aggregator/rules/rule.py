"""What a rule must do."""

from typing import ClassVar

from fedledger.aggregator.defence_method import DefenceMethod
from fedledger.aggregator.view import RoundView
from fedledger.kernels.clipping import UNCLIPPED
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import AggregationPlan, Kernel, ScreenScores
from fedledger.protocol.update import Updates


class Rule(DefenceMethod):
    """The contract holds each round to its `kernel`. Every machine must get the same bits from it."""

    kernel: ClassVar[Kernel] = Kernel.WEIGHTED_SUM
    takes_weights: ClassVar[bool] = False

    def plan(self, updates: Updates, weights: list[int], measured: ScreenScores | None) -> AggregationPlan:
        """For all of a round's updates. `measured` is its own work, if it is a screen too."""
        rows = [row for row, weight in enumerate(weights) if weight]
        recipe = self.recipe(updates.rows(rows), [weights[row] for row in rows])

        def spread(values: list[int]) -> list[int]:
            by_row = dict(zip(rows, values, strict=True))
            return [by_row.get(row, 0) for row in range(len(updates))]

        return recipe.model_copy(update={"weights": spread(recipe.weights), "clips": spread(recipe.clips)})

    def recipe(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """For the updates that the screens left a weight."""
        return AggregationPlan(kernel=self.kernel, weights=weights, clips=[UNCLIPPED] * len(updates))

    def change(self, view: RoundView, recipe: AggregationPlan) -> Array:
        """The change to the parameters, for a rule whose kernel is `CUSTOM`."""
        raise NotImplementedError
