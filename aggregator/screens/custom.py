"""A user's own screen: `function(view, **settings)` gives each update a weight from 0 to 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.view import RoundView
from fedledger.errors import BadInput
from fedledger.protocol.layout import Array
from fedledger.user_code.loading import users_code


class CustomScreen(ReweightingScreen):
    """A screen that calls a function from the user's own file."""

    name: str
    function: Callable[[RoundView], Any]

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: the user's function is called for any number."""
        return 1

    def weigh(self, view: RoundView) -> Array:
        """Calls the function, and checks that it gave one weight from 0 to 1 for each update."""
        with users_code(self.name):
            weights = np.asarray(self.function(view), np.float64)
        if weights.shape != (len(view.updates),) or not ((weights >= 0) & (weights <= 1)).all():
            raise BadInput(f"{self.name} must return one weight from 0 to 1 for each of view.updates")
        return weights
