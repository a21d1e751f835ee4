"""DAGMM: screens for updates that are unlikely under a Gaussian mixture of an autoencoder's codes and errors."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.screens.blocks import robust_deviation
from fedledger.aggregator.screens.learned.detector import LearnedDetectorScreen
from fedledger.aggregator.view import RoundView
from fedledger.protocol.layout import Array, Weights


class Dagmm(LearnedDetectorScreen):
    """Leaves out updates of high energy in a deep autoencoding Gaussian mixture of clean ones (Zong 2018)."""

    with_deviation: ClassVar[bool] = False

    margin: float = Field(default=3.0, gt=0, description="use a number of robust deviations, such as 3.0")

    def fit(self, clean: Array, seed: int) -> Weights:
        """Fits the autoencoder and its mixture to samples of clean updates."""
        from fedledger.aggregator.screens.learned import dagmm_network

        return dagmm_network.fit(clean, self.with_deviation, seed)

    def weigh(self, view: RoundView) -> Array:
        """Keeps the updates whose energy is within `margin` robust deviations of the round's median."""
        from fedledger.aggregator.screens.learned import dagmm_network

        energies = view.settled("energies", dagmm_network.energies(*self.samples(view), self.with_deviation))
        # Real updates are never quite like simulated ones, so the limit follows the round's own.
        kept: Array = energies <= np.median(energies) + self.margin * max(1, robust_deviation(energies))
        return kept


class StdDagmm(Dagmm):
    """DAGMM with each update's standard deviation as one more feature, against free-riders (Lin 2019)."""

    with_deviation: ClassVar[bool] = True
