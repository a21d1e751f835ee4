"""What rules and screens share: settings, and conditions that are checked before round 1."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedledger.config.methods import Section
from fedledger.config.schema import MAX_NODES_PER_ROUND
from fedledger.protocol.layout import Layout

if TYPE_CHECKING:
    from fedledger.training.validation import Validation


class DefenceMethod(Section):
    """Its fields are its settings in the config. A method that both judges and combines is a screen and a rule."""

    needs_validation: ClassVar[bool] = False
    # It runs without a validation set, and uses one where the task has it.
    prefers_validation: ClassVar[bool] = False
    most_nodes: ClassVar[int] = MAX_NODES_PER_ROUND

    def fewest_nodes(self) -> int:
        """The nodes a round that its settings need."""
        return 1

    def missing_requirement(self, layout: Layout, validation: "Validation | None") -> str | None:
        """What it needs that the task has not."""
        return None


class ByzantineRobust(DefenceMethod):
    """A method that withstands a stated number of hostile nodes."""

    hostile: int | None = Field(default=None, ge=0, description="use a whole number of nodes, 0 or more")

    def tolerated(self, updates: int, most: int) -> int:
        """A fifth by default. A round that some nodes missed withstands as many as it can."""
        return max(0, min(most, max(1, updates // 5) if self.hostile is None else self.hostile))
