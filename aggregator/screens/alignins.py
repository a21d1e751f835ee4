"""AlignIns: a backdoor screen on each update's direction and signs."""

import numpy as np
from pydantic import Field

from fedledger.aggregator.rules.mean import ClippedMean
from fedledger.aggregator.screens.blocks import unit
from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.view import RoundView
from fedledger.kernels.sign_vote import sign_vote
from fedledger.protocol.layout import Array, parameters_of


class AlignIns(ReweightingScreen, ClippedMean):
    """Keeps updates with a usual cosine to the model and usual signs in their largest values (Xu 2025)."""

    multiple: float = Field(default=1.0, ge=0.01, le=1e6, description="use a multiple of the median norm, as 1.0")
    share: float = Field(default=0.3, gt=0, le=1, description="use the share of coordinates whose signs count")
    radius: float = Field(default=1.0, gt=0, description="use a number of standard deviations, such as 1.0")

    def weigh(self, view: RoundView) -> Array:
        """Keeps the updates whose cosine and sign agreement both lie within `radius` of the median."""
        updates, layout, scores = view.updates, view.updates.layout, []
        model = unit(parameters_of(layout, view.model).astype(np.float64))
        majority, skipped = np.sign(sign_vote(updates, [1] * len(updates))), int((1 - self.share) * len(model))
        for row in range(len(updates)):
            own = updates[row].parameters(layout)
            largest = np.abs(own) >= np.sort(np.abs(own))[skipped]
            scores.append((unit(own.astype(np.float64)) @ model, (np.sign(own) == majority)[largest].mean()))
        found = np.array(scores)
        gaps = view.settled("deviations", np.abs(found - np.median(found, 0)) / found.std(0).clip(1e-9))
        kept: Array = gaps.max(1) < self.radius
        return kept
