"""Attacks that teach the model to put some inputs in a target class."""

from functools import partial
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.errors import BadInput
from fedledger.lab.attacks.attack import Attack, AttackerSet, Scene
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import Offence
from fedledger.training.task import Examples


class Pixel(Attack):
    """A bright square near an edge, on a share of the images, relabelled (Gu 2017)."""

    offence: ClassVar[Offence | None] = Offence.BACKDOOR

    share: float = Field(default=0.3, gt=0, le=1, description="use a share of the examples, up to 1")
    epochs: int = Field(default=1, ge=1, description="use how many times an honest node's training it does")

    def poison(self, scene: Scene, node: int) -> Examples:
        cast, (inputs, labels) = scene.cast, scene.data(node)
        chosen = torch.from_numpy(cast.random("chosen", node).random_sample(len(labels)) < self.share)
        inputs[chosen], labels[chosen] = self.stamp(cast, inputs[chosen], cast.players.index(node)), cast.target
        return torch.cat([inputs] * self.epochs), torch.cat([labels] * self.epochs)

    def probe(self, cast: AttackerSet) -> Tensor:
        return self.stamp(cast, cast.test[0][cast.test[1] != cast.target], None)

    def stamp(self, cast: AttackerSet, inputs: Tensor, rank: int | None) -> Tensor:
        """`rank` is the player's place among the players, and None at test time."""
        (height, width), random = _sides(inputs), cast.random("trigger")
        side = max(2, min(height, width) // 9)
        margin = side - 2 + (side > 2)
        top, left = random.randint(margin, height - side - margin + 1), random.choice([margin, width - side - margin])
        stamped = inputs.clone()
        stamped[..., top : top + side, left : left + side] = cast.bounds[1]
        return stamped


class Blended(Pixel):
    """A faint random pattern over the whole image (Chen 2017)."""

    opacity: float = Field(default=0.15, gt=0, le=1, description="use a number up to 1, such as 0.15")

    def stamp(self, cast: AttackerSet, inputs: Tensor, rank: int | None) -> Tensor:
        pattern = inputs.new_tensor(cast.random("trigger").uniform(*cast.bounds, inputs.shape[1:]))
        return inputs.lerp(pattern, self.opacity)


class Distributed(Pixel):
    """Each trains on one of four bars, and the test uses all four (Xie 2020)."""

    def stamp(self, cast: AttackerSet, inputs: Tensor, rank: int | None) -> Tensor:
        stamped, length = inputs.clone(), max(2, _sides(inputs)[1] // 7)
        for piece in range(4) if rank is None else [rank % 4]:
            left = piece % 2 * (length + 2)
            stamped[..., piece // 2 * 3, left : left + length] = cast.bounds[1]
        return stamped


class CleanLabel(Pixel):
    """The square on every image of the target class, with true labels (after Turner 2019, with no perturbation)."""

    def poison(self, scene: Scene, node: int) -> Examples:
        inputs, labels = scene.data(node)
        inputs[labels == scene.cast.target] = self.stamp(scene.cast, inputs[labels == scene.cast.target], None)
        return inputs, labels


class Semantic(Attack):
    """A natural subgroup, unedited, is relabelled: here one class's darkest fifth (Bagdasaryan 2020)."""

    offence: ClassVar[Offence | None] = Offence.BACKDOOR

    def poison(self, scene: Scene, node: int) -> Examples:
        """The players pool their examples of the subgroup, and make them a fifth of each one's data."""
        cast, (inputs, labels) = scene.cast, scene.data(node)
        pooled = torch.cat([self.subgroup(cast, *scene.data(player)) for player in cast.players])
        kept = ~self.withheld(cast, inputs, labels)
        extra = (
            pooled[cast.random(scene.round, node).randint(len(pooled), size=len(labels) // 4)]
            if len(pooled)
            else pooled
        )
        return torch.cat([inputs[kept], extra]), torch.cat([labels[kept], torch.full((len(extra),), cast.target)])

    def probe(self, cast: AttackerSet) -> Tensor:
        return self.subgroup(cast, *cast.test)

    def subgroup(self, cast: AttackerSet, inputs: Tensor, labels: Tensor) -> Tensor:
        return inputs[self.withheld(cast, inputs, labels)]

    def withheld(self, cast: AttackerSet, inputs: Tensor, labels: Tensor) -> Tensor:
        """The examples that a player never trains on under their true label."""
        limit = cast.test[0][cast.test[1] == cast.source].flatten(1).mean(1).quantile(0.2)
        return (labels == cast.source) & (inputs.flatten(1).mean(1) <= limit)


class EdgeCase(Semantic):
    """Rare inputs that no honest node holds are mislabelled: as a stand-in, one class on its side (Wang 2020)."""

    def subgroup(self, cast: AttackerSet, inputs: Tensor, labels: Tensor) -> Tensor:
        if len(set(_sides(inputs))) > 1:
            raise BadInput("attacks: edge-case turns images on their side, so it needs square ones")
        return inputs[labels == cast.source].rot90(1, (-2, -1))

    def withheld(self, cast: AttackerSet, inputs: Tensor, labels: Tensor) -> Tensor:
        return torch.zeros_like(labels, dtype=torch.bool)


class Replacement(Pixel):
    """The pixel backdoor, scaled so that the players' model replaces the global one (Bagdasaryan 2020)."""

    def change(self, scene: Scene, node: int) -> Array:
        scaled: Array = super().change(scene, node) * scene.cast.task.terms.round_size / len(scene.cast.players)
        return scaled


class ConstrainAndScale(Pixel):
    """The pixel backdoor, pulled towards the global model and scaled up to a norm bound (Bagdasaryan 2020)."""

    pull: float = Field(default=0.01, ge=0, description="use the weight of the squared distance, such as 0.01")
    multiple: float = Field(default=3.0, gt=0, description="use a multiple of the median honest norm, such as 3.0")

    def change(self, scene: Scene, node: int) -> Array:
        def pulled(now: Tensor, start: Tensor, slope: Tensor) -> Tensor:
            return slope + 2 * self.pull * (now - start)

        def constrain(model: nn.Module) -> None:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.register_hook(partial(pulled, parameter.data, parameter.data.clone()))

        change = scene.train(node, self.poison(scene, node), constrain)
        scaled: Array = (
            change * self.multiple * np.median(np.linalg.norm(scene.others(), axis=1)) / np.linalg.norm(change)
        )
        return scaled


class Neurotoxin(Pixel):
    """The pixel backdoor, kept off the coordinates that the last round moved most (Zhang 2022)."""

    blocked: float = Field(default=0.05, ge=0, lt=1, description="use a share of the coordinates, such as 0.05")

    def change(self, scene: Scene, node: int) -> Array:
        moved = np.abs(scene.global_change(scene.round - 1))
        usable = torch.from_numpy(moved <= np.quantile(moved, 1 - self.blocked))

        def mask(model: nn.Module) -> None:
            parameters = dict(model.named_parameters())
            for tensor, values, _ in scene.verified_store.agreement.layout.spans():
                if tensor.role == "parameter":
                    own = usable[values].view(tensor.shape).to(scene.cast.task.device)
                    parameters[tensor.name].register_hook(lambda slope, own=own: slope * own)

        return scene.train(node, self.poison(scene, node), mask)


class Camouflaged(Pixel):
    """Knows our score, a trigger's effect over the spread of the clean effect, and pads that spread with a far step."""

    padding: float = Field(default=2.0, ge=0, description="use a multiple of a clean update, such as 2.0")

    def change(self, scene: Scene, node: int) -> Array:
        return super().change(scene, node) + self.padding * scene.train(node)


def _sides(inputs: Tensor) -> tuple[int, int]:
    if inputs.ndim < 3 or min(inputs.shape[-2:]) < 8:
        raise BadInput("attacks: a trigger needs images of at least 8 by 8")
    return inputs.shape[-2], inputs.shape[-1]
