"""Poison that the attackers draw for themselves."""

import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.lab.attacks.attack import Scene
from fedledger.lab.attacks.poisoning import TargetedFlip
from fedledger.protocol.layout import Array
from fedledger.training.gan import Gan
from fedledger.training.model_cache import on_model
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
        attackers, (inputs, labels) = scene.attackers, scene.data(node)
        inputs, labels = inputs[labels != attackers.source], labels[labels != attackers.source]
        if not len(labels):
            return inputs, labels

        def draw(model: nn.Module) -> Tensor:
            def is_source(fakes: Tensor) -> Tensor:
                """The one class that the GAN knows, against all the others."""
                batch = attackers.task.to_device((fakes, torch.zeros(len(fakes), dtype=torch.long)))
                logits: Tensor = attackers.task.forward(model.eval(), batch)[0].cpu().roll(-attackers.source, 1)
                return logits

            seed_everything(attackers.random("gan", scene.round, node).randint(2**31))
            gan = Gan(inputs, torch.zeros_like(labels), 1)
            gan.fit(self.steps, is_source)
            return gan.draw(torch.zeros(1 + len(labels) // 3, dtype=torch.long)).detach()

        fakes = on_model(attackers.task, scene.weights, draw)
        return torch.cat([inputs, fakes]), torch.cat([labels, labels.new_full((len(fakes),), attackers.target)])
