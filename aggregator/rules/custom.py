"""A user's own rule: `function(view, weights, **settings)` gives the change to the parameters as floats.

No contract can recompute it, so its rounds are marked as not provable.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.view import RoundView
from fedledger.errors import BadInput
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import ONE, AggregationPlan, Kernel
from fedledger.user_code.loading import users_code


class CustomRule(Rule):
    """A rule that calls a function from the user's own file."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM
    takes_weights: ClassVar[bool] = True

    name: str
    function: Callable[[RoundView, Array], Any]

    def change(self, view: RoundView, plan: AggregationPlan) -> Array:
        """Calls the function, and checks that it gave one value for each parameter."""
        layout = view.updates.layout
        with users_code(self.name):
            change = np.asarray(self.function(view, np.array(plan.weights) / ONE), np.float32)
        if change.shape != (layout.parameter_size,):
            raise BadInput(f"{self.name} must return a vector as long as one row of view.updates.floats")
        return change
