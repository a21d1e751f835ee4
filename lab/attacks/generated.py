"""Poison that the attackers draw for themselves."""

import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.lab.attacks.attack import Attack, AttackerSet, Scene
from fedledger.lab.attacks.poisoning import TargetedFlip
from fedledger.lab.model_internals import features, logits
from fedledger.protocol.layout import Array
from fedledger.training.gan import Gan
from fedledger.training.model_cache import on_model
from fedledger.training.networks import descend
from fedledger.training.randomness import seed_everything
from fedledger.training.task import Examples


class GanPoison(TargetedFlip):
    """A GAN draws a class that they do not use from the global model, and they mislabel that (after Zhang 2019)."""

    steps: int = Field(default=60, ge=1, description="use the GAN's steps in each round, such as 60")
    scale: float = Field(default=3.0, gt=0, description="use a multiple of the update, such as 3.0")

    def change(self, scene: Scene, node: int) -> Array:
        """Scales the poisoned update."""
        return self.scale * super().change(scene, node)

    def poison(self, scene: Scene, node: int) -> Examples:
        """Replaces the node's examples of the source class with generated ones, labelled as the target."""
        attackers, (inputs, labels) = scene.cast, scene.data(node)
        inputs, labels = inputs[labels != attackers.source], labels[labels != attackers.source]
        if not len(labels):
            return inputs, labels

        def draw(model: nn.Module) -> Tensor:
            def is_source(fakes: Tensor) -> Tensor:
                """The one class that the GAN knows, against all the others."""
                return logits(attackers.task, model.eval(), fakes).roll(-attackers.source, 1)

            seed_everything(attackers.random("gan", scene.round, node).randint(2**31))
            gan = Gan(inputs, torch.zeros_like(labels), 1)
            gan.fit(self.steps, is_source)
            return gan.draw(torch.zeros(1 + len(labels) // 3, dtype=torch.long)).detach()

        fakes = on_model(attackers.task, scene.weights, draw)
        return torch.cat([inputs, fakes]), torch.cat([labels, labels.new_full((len(fakes),), attackers.target)])


class FeatureCollision(Attack):
    """Rightly labelled examples are edited to have the features of chosen test inputs (Shafahi 2018).

    As in the paper, it works where the features are frozen and only the last layer trains.
    """

    chosen: int = Field(default=3, ge=1, description="use how many test inputs it aims at, such as 3")
    poisons: int = Field(default=30, ge=1, description="use the poisons for each of them, such as 30")
    bound: float = Field(default=0.3, gt=0, le=1, description="use a share of the inputs' range that a value may move")
    steps: int = Field(default=20, ge=1, description="use the steps of the search in each round, such as 20")

    def probe(self, attackers: AttackerSet) -> Tensor:
        """Returns the chosen test inputs, which the seed picks from the source class."""
        inputs, labels = attackers.test
        candidates = inputs[labels == attackers.source]
        return candidates[attackers.random("chosen").permutation(len(candidates))[: self.chosen]]

    def poison(self, scene: Scene, node: int) -> Examples:
        """Adds edited copies of the node's examples of the target class, under that class."""
        attackers, (inputs, labels) = scene.cast, scene.data(node)
        candidates = inputs[labels == attackers.target]
        if not len(candidates):
            return inputs, labels
        goals = self.probe(attackers).repeat_interleave(self.poisons, 0)
        bases = candidates[attackers.random("bases", node).randint(len(candidates), size=len(goals))]
        low, high = attackers.bounds
        reach = self.bound * (high - low)

        def collide(model: nn.Module) -> Tensor:
            wanted, poisons = features(attackers.task, model.eval(), goals).detach(), bases.clone().requires_grad_()
            optimizer = torch.optim.Adam([poisons], reach / 10)
            for _ in range(self.steps):
                descend(optimizer, (features(attackers.task, model, poisons) - wanted).square().sum())
                poisons.data.clamp_(bases - reach, bases + reach).clamp_(low, high)
            return poisons.detach()

        poisons = on_model(attackers.task, scene.weights, collide)
        return torch.cat([inputs, poisons]), torch.cat([labels, labels.new_full((len(poisons),), attackers.target)])
