"""Updates that an autoencoder of clean ones cannot rebuild."""

from typing import ClassVar

from fedledger.aggregator.screens.rehearsal import Rehearsed
from fedledger.aggregator.view import RoundView
from fedledger.exact.ordered import total
from fedledger.layout import Array, Weights


class Autoencoder(Rehearsed):
    """Lowers an update's weight by the square of its error in an autoencoder of clean ones (after Li 2019)."""

    variational: ClassVar[bool] = False

    def fit(self, clean: Array, seed: int) -> Weights:
        from fedledger.learning.detectors import autoencoding

        return autoencoding.fit(clean, self.variational, seed)

    def errors(self, view: RoundView) -> Array:
        from fedledger.learning.detectors import autoencoding

        return view.settled("errors", autoencoding.errors(*self.samples(view)))

    def weigh(self, view: RoundView) -> Array:
        errors = self.errors(view)
        weights: Array = ((1 + errors.min()) / (1 + errors)) ** 2
        return weights


class Spectral(Autoencoder):
    """Leaves out updates whose error in a variational autoencoder is over the round's mean (Li 2020)."""

    variational: ClassVar[bool] = True

    def weigh(self, view: RoundView) -> Array:
        errors = self.errors(view)
        kept: Array = errors <= max(errors.min(), total(errors) / len(errors))
        return kept
