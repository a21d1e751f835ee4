"""What a way of mending must do."""

from typing import Any

import numpy as np

from fedledger.config.methods import Section
from fedledger.protocol.layout import Layout, Weights, apply_delta
from fedledger.training.validation import Validation


class BackdoorRemover(Section):
    """Its fields are its settings."""

    def mend(self, validation: Validation, layout: Layout, weights: Weights, sites: list[Any]) -> tuple[Weights, str]:
        """`sites` holds a data set for each. Gives the weights, and in words what was done."""
        raise NotImplementedError


def tuned(validation: Validation, layout: Layout, weights: Weights, sites: list[Any], seed: int) -> Weights:
    """After one federated round on these data sets, by the plain mean."""
    changes = (
        validation.train_on_validation(layout, weights, site, 1, seed + place) for place, site in enumerate(sites)
    )
    return apply_delta(layout, weights, sum(changes, np.zeros(layout.parameter_size)) / len(sites))
