"""A norm bound and a little noise, against backdoors. It gives no privacy guarantee."""

import math
from fractions import Fraction
from typing import ClassVar

from pydantic import Field

from fedledger.aggregator.rules.rule import Rule
from fedledger.aggregator.view import RoundView
from fedledger.crypto.seeds import derive
from fedledger.kernels.aggregate import weighted_mean
from fedledger.kernels.clipping import clip_factors, length, median_squared_norm, squared_norms
from fedledger.privacy.discrete_gaussian import discrete_gaussian
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import AggregationPlan, Kernel, ScreenScores
from fedledger.protocol.update import MIN_EXPONENT, Updates

_NOISE_BITS = 12


class WeakDp(Rule):
    """The mean of bounded updates with a little noise; no privacy guarantee (Sun 2019)."""

    kernel: ClassVar[Kernel] = Kernel.CUSTOM

    bound: float = Field(default=3.0, ge=1e-9, le=1e9, description="use the largest L2 norm, such as 3.0")
    noise: float = Field(default=0.002, ge=0, le=1e9, description="use a standard deviation, such as 0.002")
    relative: bool = Field(default=False, description="use true to count bound and noise in median norms")

    def plan(self, updates: Updates, weights: list[int], measured: ScreenScores | None) -> AggregationPlan:
        """Clips the updates that have a weight to the bound.

        A relative bound uses the median of all updates, so that one who gets honest nodes left out does not raise it.
        """
        norms = squared_norms(updates)
        clips = clip_factors(norms, Fraction(self.bound) ** 2 * self._unit(norms))
        clips = [clip if weight else 0 for clip, weight in zip(clips, weights, strict=True)]
        return AggregationPlan(kernel=self.kernel, weights=weights, clips=clips)

    def change(self, view: RoundView, plan: AggregationPlan) -> Array:
        """The mean of the clipped updates, plus discrete Gaussian noise from the round's seed."""
        mean = weighted_mean(view.updates, plan)
        if not self.noise:
            return mean
        deviation = self.noise * (length(median_squared_norm(squared_norms(view.updates))) if self.relative else 1)
        noise = discrete_gaussian(derive(view.seed, "weak-dp"), 2**_NOISE_BITS, view.updates.layout.size)
        noised: Array = mean + noise[: len(mean)] * math.ldexp(deviation, -_NOISE_BITS)
        return noised

    def _unit(self, norms: list[int]) -> int:
        return median_squared_norm(norms) if self.relative else 1 << -2 * MIN_EXPONENT
