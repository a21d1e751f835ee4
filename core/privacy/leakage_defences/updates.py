"""Protections that rework the finished update."""

import numpy as np
from pydantic import Field

from fedledger.crypto.csprng import Csprng
from fedledger.privacy.leakage_defences.protection import Protection, TrainingContext, keep_largest
from fedledger.protocol.layout import Array
from fedledger.training.randomness import gaussian


class Noise(Protection):
    """Gaussian noise on the parameters' change, sized by its norm (after Zhu 2019)."""

    ratio: float = Field(default=1.0, gt=0, description="use the noise's norm over the update's, such as 1.0")

    def update(self, context: TrainingContext, change: Array) -> None:
        """Adds noise from a cryptographic stream."""
        own = change[: context.layout.parameter_size]
        own += self.ratio * np.sqrt(np.square(own, dtype=np.float64).mean()) * gaussian(Csprng(), len(own)).numpy()


class Clip(Protection):
    """Bounds the norm of the parameters' change, and keeps its direction (after Zhu 2019)."""

    norm: float = Field(default=1.0, gt=0, description="use the largest L2 norm, such as 1.0")

    def update(self, context: TrainingContext, change: Array) -> None:
        """Scales the change down to the bound, if it is longer."""
        own = change[: context.layout.parameter_size]
        own *= self.norm / max(self.norm, float(np.sqrt(np.square(own, dtype=np.float64).sum())))


class Compress(Protection):
    """Zeroes each tensor's smallest changes (Zhu 2019)."""

    dropped: float = Field(default=0.9, ge=0, lt=1, description="use a share of the values, under 1")

    def update(self, context: TrainingContext, change: Array) -> None:
        """Keeps each tensor's largest changes."""
        for tensor, values, _ in context.layout.spans():
            if tensor.role == "parameter" and tensor.size:
                keep_largest(change[values], np.abs(change[values]), self.dropped)
