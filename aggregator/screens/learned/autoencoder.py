"""Screens for updates that an autoencoder of clean ones cannot reconstruct."""

from typing import ClassVar

from fedledger.aggregator.screens.learned.detector import LearnedDetectorScreen
from fedledger.aggregator.view import RoundView
from fedledger.kernels.ordered import total
from fedledger.protocol.layout import Array, Weights


class Autoencoder(LearnedDetectorScreen):
    """Lowers an update's weight by the square of its error in an autoencoder of clean ones (after Li 2019)."""

    variational: ClassVar[bool] = False

    def fit(self, clean: Array, seed: int) -> Weights:
        """Fits the autoencoder to samples of clean updates."""
        from fedledger.aggregator.screens.learned import autoencoder_network

        return autoencoder_network.fit(clean, self.variational, seed)

    def errors(self, view: RoundView) -> Array:
        """Each update's reconstruction error."""
        from fedledger.aggregator.screens.learned import autoencoder_network

        return view.settled("errors", autoencoder_network.errors(*self.samples(view)))

    def weigh(self, view: RoundView) -> Array:
        """Gives the update with the least error the full weight, and the others less."""
        errors = self.errors(view)
        weights: Array = ((1 + errors.min()) / (1 + errors)) ** 2
        return weights


class Spectral(Autoencoder):
    """Leaves out updates whose error in a variational autoencoder is over the round's mean (Li 2020)."""

    variational: ClassVar[bool] = True

    def weigh(self, view: RoundView) -> Array:
        """Keeps the updates whose error is at most the round's mean."""
        errors = self.errors(view)
        kept: Array = errors <= max(errors.min(), total(errors) / len(errors))
        return kept
