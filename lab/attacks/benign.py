"""Honest nodes that are unusual. No penalty may touch them."""

from typing import ClassVar

import torch
from pydantic import Field

from fedledger.lab.attacks.attack import Attack, Scene
from fedledger.lab.attacks.poisoning import LabelFlip
from fedledger.protocol.layout import Array
from fedledger.training.task import Examples
from fedledger.training.trainer import NothingLearned


class Ordinary(Attack):
    """No attack."""

    innocent: ClassVar[bool] = True


class Absent(Ordinary):
    """The attackers abstain. An attacked run is compared with this one."""

    def change(self, scene: Scene, node: int) -> Array:
        """Abstains."""
        raise NothingLearned("it is absent")


class NoisyLabels(Ordinary):
    """A share of each one's labels is random."""

    share: float = Field(default=0.2, ge=0, le=1, description="use a share of the labels, up to 1")

    def poison(self, scene: Scene, node: int) -> Examples:
        """Replaces a fixed share of the labels with random ones."""
        (inputs, labels), random = scene.data(node), scene.cast.random("labels", node)
        wrong = torch.from_numpy(random.random_sample(len(labels)) < self.share)
        return inputs, torch.where(
            wrong, torch.from_numpy(random.randint(scene.cast.classes, size=len(labels))), labels
        )


class Miscoded(LabelFlip):
    """Sites whose labels are all inverted by mistake."""

    innocent: ClassVar[bool] = True


class Twins(Ordinary):
    """Sites with one class mix and disjoint examples, perhaps from a scanner that shows negatives."""

    negative: bool = Field(default=False, description="use true or false")

    def poison(self, scene: Scene, node: int) -> Examples:
        """Deals the twins' pooled examples out evenly, class by class."""
        attackers = scene.cast
        inputs, labels = (torch.cat(parts) for parts in zip(*map(scene.data, attackers.nodes), strict=True))
        own = labels.argsort(stable=True)[attackers.nodes.index(node) :: len(attackers.nodes)]
        return sum(attackers.bounds) - inputs[own] if self.negative else inputs[own], labels[own]
