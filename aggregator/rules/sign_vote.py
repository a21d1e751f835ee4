"""The majority vote on signs."""

from typing import ClassVar

from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.kernels.clipping import UNCLIPPED
from fedledger.protocol.round_record import AggregationPlan, Kernel
from fedledger.protocol.update import Updates


class SignVote(Rule):
    """signSGD: each parameter moves by 2 ** -step_bits, the way that most updates move it (Bernstein 2019)."""

    kernel: ClassVar[Kernel] = Kernel.SIGN_VOTE

    step_bits: int = Field(default=8, ge=0, le=100, description="use a whole number up to 100; 8 is a step of 1/256")

    def plan_counted(self, updates: Updates, weights: list[int]) -> AggregationPlan:
        """A sign vote with this rule's step."""
        return AggregationPlan(
            kernel=self.kernel, weights=weights, clips=[UNCLIPPED] * len(updates), parameter=self.step_bits
        )
