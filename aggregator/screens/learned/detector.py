"""The base of the learned screens, and the clean updates that they learn from."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from fedledger.aggregator.screens.blocks import output_layer
from fedledger.aggregator.screens.reweighting import ReweightingScreen
from fedledger.aggregator.view import RoundView, shuffled
from fedledger.protocol.layout import Array, Weights, apply_delta

_COORDINATES = 256


def simulated_clean_updates(view: RoundView, places: Array, rounds: int, nodes: int) -> Iterator[Array]:
    """Simulates a small federation on the validation set, and yields some coordinates of each round's updates.

    Each simulated node holds a random quarter of the examples.
    """
    layout, weights = view.updates.layout, view.model
    count = max(1, min(len(view.clean.dataset), 512) // 4)
    for round in range(rounds):
        rows, mean = [], np.zeros(layout.parameter_size, np.float32)
        for seed in (view.random_seed("rehearsal", round, node) for node in range(nodes)):
            change = view.clean.train_on_validation(layout, weights, view.clean.sample(count, seed), view.round, seed)
            rows.append(change[places])
            mean += change / nodes
        # Real nodes take more steps a round than these.
        weights = apply_delta(layout, weights, 2 * mean)
        yield np.array(rows, np.float64)


class LearnedDetectorScreen(ReweightingScreen):
    """Scores a fixed sample of each update by a detector that is fitted in the first round."""

    needs_validation: ClassVar[bool] = True

    def fit(self, clean: Array, seed: int) -> Weights:
        """Fits the detector to samples of clean updates, and gives its weights."""
        raise NotImplementedError

    def samples(self, view: RoundView) -> tuple[Weights, Array]:
        """The detector, and this round's samples. Both count in their own round's median norm."""
        layout = view.updates.layout
        layer = output_layer(layout)
        last = layer[0].ravel() if layer else np.arange(layout.parameter_size)
        places = last[shuffled(view.sketch_key, "sample", len(last))[:_COORDINATES]]

        def learn() -> Weights:
            clean = np.concatenate(list(map(_relative, simulated_clean_updates(view, places, rounds=16, nodes=10))))
            return self.fit(clean, view.random_seed("fit"))

        return view.learned(learn), _relative(view.updates.at(places))


def _relative(rows: Array) -> Array:
    scaled: Array = rows * np.sqrt(rows.shape[1]) / (np.median(np.linalg.norm(rows, axis=1)) or 1)
    return scaled.clip(-1e6, 1e6)
