"""The interface of a method that removes a backdoor from a finished model."""

from typing import Any

import numpy as np

from fedledger.config.methods import Section
from fedledger.protocol.layout import Layout, Weights, apply_delta
from fedledger.training.validation import Validation


class BackdoorRemover(Section):
    """A method of `audit mend`. Its fields are its settings."""

    def mend(self, validation: Validation, layout: Layout, weights: Weights, sites: list[Any]) -> tuple[Weights, str]:
        """Gives the weights without the backdoor, and in words what was done. `sites` holds each site's data set."""
        raise NotImplementedError


def tuned(validation: Validation, layout: Layout, weights: Weights, sites: list[Any], seed: int) -> Weights:
    """The weights after one round of FedAvg on these data sets."""
    changes = (
        validation.train_on_validation(layout, weights, site, 1, seed + place) for place, site in enumerate(sites)
    )
    return apply_delta(layout, weights, sum(changes, np.zeros(layout.parameter_size)) / len(sites))
