"""Loss monitoring: when the round would raise the loss, a search for the nodes that do it."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.screens.reweighting import Abstains, ReweightingScreen
from fedledger.aggregator.view import RoundView
from fedledger.kernels.aggregate import linear_combination
from fedledger.kernels.clipping import squared_norms
from fedledger.protocol.layout import Array


class LossMonitor(ReweightingScreen):
    """If the mean would raise the validation loss, halves the nodes until it finds those that do (after Jiang 2021)."""

    needs_validation: ClassVar[bool] = True

    margin: float = Field(default=0.05, ge=0, description="use a share of the loss, such as 0.05")

    def weigh(self, view: RoundView) -> Array:
        """Keeps the updates that can join the mean without raising the validation loss past the margin."""
        count = len(view.updates)

        def loss(kept: Array) -> float:
            weights = view.moved(linear_combination(view.updates, kept / max(1, kept.sum())))
            found = view.clean.measures(weights).get("loss", math.inf)
            # A wrecked model's loss differs widely between machines.
            capped = min(found, 1e6) if math.isfinite(found) else 1e6
            return float(view.settled(f"loss/{np.packbits(kept).tobytes().hex()}", [capped])[0])

        # The alarm is against the model as it stands, and its recent past.
        kept, now = np.zeros(count, bool), loss(np.zeros(count, bool))
        view.state["recent"] = recent = (view.state.get("recent", np.array([now])) + now) / 2
        usual = min(now, recent[0])
        limit = usual + self.margin * abs(usual)

        def admit(rows: Array) -> None:
            """Tries some rows on top of those kept so far, since a few uneven sites alone raise the loss."""
            kept[rows] = True
            if loss(kept) > limit:
                kept[rows] = False
                if len(rows) > 1:
                    for half in np.array_split(rows, 2):
                        admit(half)

        # Noise makes an update long, so the short ones go first.
        norms = squared_norms(view.updates)
        admit(np.array(sorted(range(count), key=norms.__getitem__)))
        if not kept.any():
            raise Abstains("every part of the nodes raises the loss")
        return kept
