"""What a screen must do. Screens judge; rules combine."""

from statistics import median
from typing import ClassVar

from fedledger.aggregator.defence_method import DefenceMethod
from fedledger.aggregator.view import RoundView
from fedledger.protocol.agreement import Policy
from fedledger.protocol.round_record import ONE, Evidence, ScreenScores


class Screen(DefenceMethod):
    needs_updates: ClassVar[bool] = True

    def measure(self, view: RoundView) -> ScreenScores:
        """May use floats and run models."""
        raise NotImplementedError

    def weights(self, measurement: ScreenScores, policy: Policy) -> dict[int, int]:
        """In thousandths, for the nodes that lose weight. An exact function of the measurement."""
        return {node: 0 for evidence in self.evidence(measurement, policy) for node in evidence.accused}

    def evidence(self, measurement: ScreenScores, policy: Policy) -> list[Evidence]:
        """What goes to the contract. An exact function of the measurement."""
        return []

    def left_out(self, measurement: ScreenScores, policy: Policy) -> list[int]:
        """The nodes to which this screen gives no weight, or under a tenth of the median weight."""
        weights = dict.fromkeys(measurement.scores, ONE) | self.weights(measurement, policy)
        typical = median(weights.values()) if weights else 0
        return [node for node, weight in sorted(weights.items()) if not weight or 10 * weight < typical]

    def reasons(self, measurement: ScreenScores, policy: Policy) -> dict[int, str]:
        """For each node that this screen leaves out, a sentence for the site's engineer."""
        return {node: self.reason(node, measurement, policy) for node in self.left_out(measurement, policy)}

    def reason(self, node: int, measurement: ScreenScores, policy: Policy) -> str:
        """What was measured of a node that is left out, the figure, the limit, and what to check."""
        weight = self.weights(measurement, policy)[node]
        return (
            f"The screen gave its update {weight / ONE:.1%} of the full weight, and an update with no weight or under "
            "a tenth of the median is left out; check how the site's data and training differ from the others'."
        )

    def caveat(self, measurement: ScreenScores, policy: Policy) -> str | None:
        """Why the screen could not judge this round, or not in full."""
        return measurement.abstained
