"""FoolsGold: a sybil screen for nodes whose updates keep pointing the same way."""

from typing import TYPE_CHECKING

import numpy as np

from fedledger.aggregator.screens.blocks import output_layer, unit
from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.view import RoundView, shuffled
from fedledger.protocol.layout import Array, Layout

if TYPE_CHECKING:
    from fedledger.training.validation import Validation

_COORDINATES = 8192


class FoolsGold(ReweightingScreen):
    """Lowers the weight of nodes whose summed updates to the output layer are alike (Fung 2020)."""

    def missing_requirement(self, layout: Layout, validation: "Validation | None") -> str | None:
        """What the model lacks: the screen reads its last weight matrix."""
        return None if output_layer(layout) else "a weight matrix"

    def weigh(self, view: RoundView) -> Array:
        """Weighs each node by one less its largest cosine with another node's summed updates."""
        updates, layer = view.updates, output_layer(view.updates.layout)
        assert layer
        places = layer[0].ravel()[shuffled(view.sketch_key, "sample", layer[0].size)[:_COORDINATES]]
        for node, own in zip(updates.nodes, updates.at(places), strict=True):
            view.state[str(node)] = (view.state.get(str(node), 0) + own).astype(np.float32)
        sums = np.array([unit(view.state[str(node)].astype(np.float64)) for node in updates.nodes])
        cosines = view.settled("cosines", sums @ sums.T) * (1 - np.eye(len(updates)))
        # An honest node that only resembles a sybil is pardoned by how much more the sybil resembles its own.
        nearest = np.maximum(cosines.max(1), 1e-12)
        weights = np.clip(1 - (cosines * np.minimum(1, nearest[:, None] / nearest)).max(1), 0, 1)
        weights = np.clip(weights / (weights.max() or 1), 1e-12, 0.99)
        spread: Array = np.clip(np.log(weights / (1 - weights)) + 0.5, 0, 1)
        return spread

    def fewest_nodes(self) -> int:
        """The nodes that a round needs: one pair."""
        return 2
