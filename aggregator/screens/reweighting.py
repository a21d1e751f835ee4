"""The base of the screens that change weights, and never give evidence for slashing."""

from collections.abc import Sized
from typing import TYPE_CHECKING, ClassVar, Literal

from fedledger.aggregator.screens.screen import Screen
from fedledger.aggregator.view import RoundView
from fedledger.protocol.agreement import Policy
from fedledger.protocol.layout import Array, Layout
from fedledger.protocol.round_record import ONE, ScreenScores, fixed

if TYPE_CHECKING:
    from fedledger.training.validation import Validation


# Each takes in those before it: a validation set that can be sampled, class scores as outputs, float inputs.
Need = Literal["validation", "classes", "inputs"]


class Abstains(Exception):
    """Raised by a screen that draws no conclusion in this round, with the reason."""


class ReweightingScreen(Screen):
    """A screen whose scores are the updates' weights.

    Any floats that decide a weight must pass through `view.settled`, so that an auditor reaches the same weights.
    """

    need: ClassVar[Need] = "validation"

    def weigh(self, view: RoundView) -> Array:
        """Gives each update a weight from 0 to 1."""
        raise NotImplementedError

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: three, so that an outlier has a majority to differ from."""
        return 3

    def missing_requirement(self, layout: Layout, validation: "Validation | None") -> str | None:
        """What the screen's `need` asks of the validation set and the model that the task lacks."""
        if not self.needs_validation:
            return None
        if validation is None or not isinstance(validation.dataset, Sized):
            return "a validation_dataset() that has a length"
        if self.need != "validation" and not validation.classes:
            return "a model that gives a score for each class"
        if self.need == "inputs" and validation.unsupported_reason:
            return f"examples that are a float tensor and a class, but {validation.unsupported_reason}"
        return None

    def measure(self, view: RoundView) -> ScreenScores:
        """Records the weights as scores, or the reason for abstaining."""
        try:
            if len(view.updates) < self.fewest_nodes():
                raise Abstains(f"fewer than {self.fewest_nodes()} updates")
            return ScreenScores(scores=dict(zip(view.updates.nodes, map(fixed, self.weigh(view)), strict=True)))
        except Abstains as reason:
            return ScreenScores(abstained=str(reason))

    def weights(self, measurement: ScreenScores, policy: Policy) -> dict[int, int]:
        """The scores, held between no weight and the full one."""
        return {node: min(max(score, 0), ONE) for node, score in measurement.scores.items()}
