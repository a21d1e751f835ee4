"""Free-riding attacks: nodes that take the model and the rewards, and do not train."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.lab.attacks.attack import Attack, Scene
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import Offence
from fedledger.training.task import Examples


class PlainRider(Attack):
    """Sends no change (Fraboni 2021)."""

    offence: ClassVar[Offence | None] = Offence.FREE_RIDING

    def change(self, scene: Scene, node: int) -> Array:
        """Returns zeros."""
        return np.zeros_like(scene.noise(node))


class RandomRider(PlainRider):
    """Sends uniform noise (Lin 2019)."""

    size: float = Field(default=1e-3, gt=0, description="use the largest value, such as 0.001")

    def change(self, scene: Scene, node: int) -> Array:
        """Returns uniform noise."""
        return scene.cast.random(scene.round, node).uniform(-self.size, self.size, len(scene.noise(node)))


class DisguisedRider(PlainRider):
    """Sends Gaussian noise that shrinks as training would (Fraboni 2021)."""

    decay: float = Field(default=1.0, ge=0, description="use the power of the round, such as 1.0")

    def change(self, scene: Scene, node: int) -> Array:
        """Returns noise that starts at the size of the first global change."""
        size = float(np.abs(scene.global_change(min(1, scene.round - 1))).mean()) or 1e-3
        return scene.noise(node) * size * float(scene.round**-self.decay)


class DeltaRider(PlainRider):
    """Sends the last global change, with noise (Lin 2019)."""

    noise: float = Field(default=1e-3, ge=0, description="use a standard deviation, such as 0.001")

    def change(self, scene: Scene, node: int) -> Array:
        """Returns the last global change plus noise."""
        return scene.global_change(scene.round - 1) + self.noise * scene.noise(node)


class TinySample(Attack):
    """Knows that our screen looks for a gradient, and trains on a handful of examples."""

    offence: ClassVar[Offence | None] = Offence.FREE_RIDING

    examples: int = Field(default=8, ge=1, description="use a whole number of examples, 1 or more")

    def poison(self, scene: Scene, node: int) -> Examples:
        """Keeps the node's first few examples."""
        inputs, labels = scene.data(node)
        return inputs[: self.examples], labels[: self.examples]
