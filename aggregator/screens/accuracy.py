"""A screen on the validation accuracy of each node's local model."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.screens.reweighting import Need, ReweightingScreen
from fedledger.aggregator.view import RoundView
from fedledger.protocol.layout import Array


class ValidationAccuracy(ReweightingScreen):
    """Leaves out nodes whose own model is far less accurate than the median one (after Bhagoji 2019)."""

    needs_validation: ClassVar[bool] = True
    need: ClassVar[Need] = "classes"

    share: float = Field(default=0.7, gt=0, le=1, description="use a share of the median accuracy, up to 1")

    def weigh(self, view: RoundView) -> Array:
        """Keeps the updates whose models reach `share` of the median accuracy."""
        found = [view.clean.measures(view.model_of(row)).get("accuracy", 0) for row in range(len(view.updates))]
        accuracies = view.settled("accuracies", found)
        kept: Array = accuracies >= self.share * np.median(accuracies)
        return kept
