"""PDGAN: a poisoning screen that compares the local models on generated examples."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.screens.reweighting import Abstains, Need, ReweightingScreen
from fedledger.aggregator.view import RoundView
from fedledger.protocol.layout import Array


class Pdgan(ReweightingScreen):
    """Leaves out nodes whose models disagree with the majority on a GAN's examples (after Zhao 2019)."""

    needs_validation: ClassVar[bool] = True
    need: ClassVar[Need] = "inputs"

    warm_up: int = Field(default=3, ge=0, description="use the rounds before the GAN is trained, such as 3")
    share: float = Field(default=0.7, gt=0, le=1, description="use a share of the median agreement, up to 1")

    def weigh(self, view: RoundView) -> Array:
        """Keeps the updates whose models reach `share` of the median agreement with the majority."""
        from fedledger.aggregator.screens import probing

        if view.round <= self.warm_up:
            raise Abstains("the model is too young to teach a GAN")
        drawn = view.learned(lambda: probing.audit_examples(view.clean, view.model, view.random_seed("gan")))
        agreement = probing.agreement(view.clean, map(view.model_of, range(len(view.updates))), drawn)
        agreement = view.settled("agreement", agreement)
        kept: Array = agreement >= self.share * np.median(agreement)
        return kept
