"""What a screen must do. Screens judge; rules combine."""

from typing import ClassVar

from fedledger.aggregator.defender import Defender
from fedledger.aggregator.view import RoundView
from fedledger.agreement import Policy
from fedledger.record import Evidence, Measurement


class Screen(Defender):
    needs_updates: ClassVar[bool] = True

    def measure(self, view: RoundView) -> Measurement:
        """May use floats and run models."""
        raise NotImplementedError

    def weights(self, measurement: Measurement, policy: Policy) -> dict[int, int]:
        """In thousandths, for the nodes that lose weight. An exact function of the measurement."""
        return {node: 0 for evidence in self.evidence(measurement, policy) for node in evidence.accused}

    def evidence(self, measurement: Measurement, policy: Policy) -> list[Evidence]:
        """What goes to the contract. An exact function of the measurement."""
        return []

    def caveat(self, measurement: Measurement, policy: Policy) -> str | None:
        """Why the screen could not judge this round, or not in full."""
        return measurement.abstained
