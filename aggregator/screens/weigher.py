"""Screens that change weights, and never a stake."""

from collections.abc import Sized
from typing import TYPE_CHECKING, ClassVar, Literal

from fedledger.aggregator.screens.screen import Screen
from fedledger.aggregator.view import RoundView
from fedledger.agreement import Policy
from fedledger.layout import Array, Layout
from fedledger.record import ONE, Measurement, fixed

if TYPE_CHECKING:
    from fedledger.learning.validation import Validation


# Each takes in those before it: a validation set that can be sampled, class scores as outputs, float inputs.
Need = Literal["validation", "classes", "inputs"]


class Abstains(Exception):
    """The screen draws no conclusion in this round, for this reason."""


class Weigher(Screen):
    """Its scores are the weights. Whatever floats decide between them must come through `view.settled`."""

    need: ClassVar[Need] = "validation"

    def weigh(self, view: RoundView) -> Array:
        """From 0 to 1, for each update."""
        raise NotImplementedError

    def fewest_nodes(self) -> int:
        return 3

    def lack(self, layout: Layout, validation: "Validation | None") -> str | None:
        if not self.needs_validation:
            return None
        if validation is None or not isinstance(validation.dataset, Sized):
            return "a validation_dataset() that has a length"
        if self.need != "validation" and not validation.classes:
            return "a model that gives a score for each class"
        if self.need == "inputs" and validation.obstacle:
            return f"examples that are a float tensor and a class, but {validation.obstacle}"
        return None

    def measure(self, view: RoundView) -> Measurement:
        try:
            if len(view.updates) < self.fewest_nodes():
                raise Abstains(f"fewer than {self.fewest_nodes()} updates")
            return Measurement(scores=dict(zip(view.updates.nodes, map(fixed, self.weigh(view)), strict=True)))
        except Abstains as reason:
            return Measurement(abstained=str(reason))

    def weights(self, measurement: Measurement, policy: Policy) -> dict[int, int]:
        return {node: min(max(score, 0), ONE) for node, score in measurement.scores.items()}
