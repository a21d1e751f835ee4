"""Aggregators that cheat in one round, and write consistent files about it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fedledger.aggregator.loop import Aggregator
from fedledger.aggregator.step import Attendance, Step
from fedledger.aggregator.view import RoundView
from fedledger.exact.aggregate import Aggregate
from fedledger.record import Recipe


@dataclass(frozen=True)
class Cheat(Step):
    round: int

    def aggregate(self, view: RoundView, attendance: Attendance, recipe: Recipe, noise_seed: bytes) -> Aggregate:
        def honest(view: RoundView = view, recipe: Recipe = recipe) -> Aggregate:
            return Step.aggregate(self, view, attendance, recipe, noise_seed)

        return self.forge(honest, view, recipe) if view.round == self.round else honest()

    def forge(self, honest: Callable[..., Aggregate], view: RoundView, recipe: Recipe) -> Aggregate:
        """`honest` computes the aggregate of any view and recipe."""
        return honest()


class OffByOne(Cheat):
    """The smallest change that there can be."""

    def forge(self, honest: Callable[..., Aggregate], view: RoundView, recipe: Recipe) -> Aggregate:
        true = honest()
        values = true.values.copy()
        values[len(values) // 2] += 1
        return replace(true, values=values)


def corruption(cheat: type[Cheat], round: int) -> Callable[[Aggregator], None]:
    def corrupt(aggregator: Aggregator) -> None:
        aggregator.step = cheat(aggregator.step.agreement, aggregator.step.defence, round)

    return corrupt
