"""What a rule must do."""

from typing import ClassVar

from pydantic import Field

from fedledger.aggregator.screens.screen import RoundView
from fedledger.config import Section
from fedledger.record import Kernel, Recipe
from fedledger.update import Update, Updates


class Rule(Section):
    """Its fields are its settings in the config. The contract holds each round to its `kernel`."""

    kernel: ClassVar[Kernel] = Kernel.WEIGHTED_SUM

    def recipe(self, updates: Updates, weights: list[int]) -> Recipe:
        """Exact integer arithmetic on the updates that the screens left a weight, and on those weights."""
        raise NotImplementedError

    def change(self, view: RoundView, recipe: Recipe) -> Update:
        """The change to the parameters, for a rule whose kernel is `CUSTOM`."""
        raise NotImplementedError

    def fewest_nodes(self) -> int:
        """The nodes a round that its settings need."""
        return 1


class Tolerant(Rule):
    """A rule that withstands a stated number of hostile nodes."""

    hostile: int | None = Field(default=None, ge=0, description="use a whole number of nodes, 0 or more")

    def tolerated(self, updates: int, most: int) -> int:
        """A fifth by default. A round that some nodes missed withstands as many as it can."""
        return max(0, min(most, max(1, updates // 5) if self.hostile is None else self.hostile))
