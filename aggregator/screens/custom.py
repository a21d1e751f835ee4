"""A user's own screen: `function(view, **settings)` gives each update a weight from 0 to 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedledger.aggregator.screens.screen import RoundView, Screen
from fedledger.agreement import Policy
from fedledger.code import users_code
from fedledger.errors import BadInput
from fedledger.record import ONE, Measurement, fixed


class CustomScreen(Screen):
    name: str
    function: Callable[[RoundView], Any]

    def measure(self, view: RoundView) -> Measurement:
        with users_code(self.name):
            weights = np.asarray(self.function(view), np.float64)
        if weights.shape != (len(view.updates),) or not ((weights >= 0) & (weights <= 1)).all():
            raise BadInput(f"{self.name} must return one weight from 0 to 1 for each of view.updates")
        return Measurement(scores=dict(zip(view.updates.nodes, map(fixed, weights), strict=True)))

    def weights(self, measurement: Measurement, policy: Policy) -> dict[int, int]:
        return {node: min(max(score, 0), ONE) for node, score in measurement.scores.items()}
