"""What a way of mending must do."""

from typing import Any

import numpy as np

from fedledger.layout import Layout, Weights, moved
from fedledger.learning.validation import Validation
from fedledger.methods import Section


class Mender(Section):
    """Its fields are its settings."""

    def mend(self, validation: Validation, layout: Layout, weights: Weights, sites: list[Any]) -> tuple[Weights, str]:
        """`sites` holds a data set for each. Gives the weights, and in words what was done."""
        raise NotImplementedError


def tuned(validation: Validation, layout: Layout, weights: Weights, sites: list[Any], seed: int) -> Weights:
    """After one federated round on these data sets, by the plain mean."""
    changes = (validation.rehearse(layout, weights, site, 1, seed + place) for place, site in enumerate(sites))
    return moved(layout, weights, sum(changes, np.zeros(layout.parameter_size)) / len(sites))
