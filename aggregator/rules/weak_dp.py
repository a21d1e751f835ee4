"""A norm bound and a little noise, against backdoors. It gives no privacy guarantee."""

import math
from fractions import Fraction
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.screens.screen import RoundView
from fedledger.exact.aggregate import combine
from fedledger.exact.clipping import clip_factor, squared_norms
from fedledger.exact.noise import discrete_gaussian
from fedledger.record import Kernel, Recipe
from fedledger.seeds import derive
from fedledger.update import MIN_EXPONENT, Update, Updates

_NOISE_BITS = 12


class WeakDp(Rule):
    """The mean of bounded updates with a little noise; no privacy guarantee (Sun 2019)."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM

    bound: float = Field(default=3.0, ge=1e-9, le=1e9, description="use the largest L2 norm, such as 3.0")
    noise: float = Field(default=0.002, ge=0, le=1e9, description="use a standard deviation, such as 0.002")

    def recipe(self, updates: Updates, weights: list[int]) -> Recipe:
        limit = int(Fraction(self.bound) ** 2 * 4**-MIN_EXPONENT)
        clips = [clip_factor(norm, limit) for norm in squared_norms(updates)]
        return Recipe(kernel=self.kernel, weights=weights, clips=clips)

    def change(self, view: RoundView, recipe: Recipe) -> Update:
        mean = combine(view.updates, recipe.model_copy(update={"kernel": Kernel.WEIGHTED_SUM})).floats()
        noise = discrete_gaussian(derive(view.seed, "weak-dp"), 2**_NOISE_BITS, len(mean))
        return Update.quantise(
            view.updates.layout, (mean + noise * math.ldexp(self.noise, -_NOISE_BITS)).astype(np.float32)
        )
