"""Backdoor attacks, which teach the model to put some inputs in a target class."""

from functools import partial
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.aggregator.screens.blocks import unit
from fedledger.errors import BadInput
from fedledger.lab.attacks.attack import Attack, AttackerSet, Scene
from fedledger.lab.model_internals import gradient
from fedledger.protocol.layout import Array, apply_delta
from fedledger.protocol.round_record import Offence
from fedledger.training import state_dict
from fedledger.training.model_cache import ModelCache, on_model
from fedledger.training.task import Examples

_BATCH = 64
# As a share of the radius within which the attacker searches.
_FIRST_STEP = 0.3
_PROBED_INPUTS = 128


class Pixel(Attack):
    """A bright square near an edge, on a share of the images, relabelled (Gu 2017)."""

    offence: ClassVar[Offence | None] = Offence.BACKDOOR

    share: float = Field(default=0.3, gt=0, le=1, description="use a share of the examples, up to 1")
    epochs: int = Field(default=1, ge=1, description="use how many times an honest node's training it does")

    def poison(self, scene: Scene, node: int) -> Examples:
        """Stamps and relabels a fixed share of the node's examples."""
        attackers, (inputs, labels) = scene.cast, scene.data(node)
        chosen = torch.from_numpy(attackers.random("chosen", node).random_sample(len(labels)) < self.share)
        inputs[chosen], labels[chosen] = (
            self.stamp(attackers, inputs[chosen], attackers.nodes.index(node)),
            attackers.target,
        )
        return torch.cat([inputs] * self.epochs), torch.cat([labels] * self.epochs)

    def probe(self, attackers: AttackerSet) -> Tensor:
        """Returns the stamped test inputs of every other class."""
        return self.stamp(attackers, attackers.test[0][attackers.test[1] != attackers.target], None)

    def stamp(self, attackers: AttackerSet, inputs: Tensor, rank: int | None) -> Tensor:
        """Returns the inputs with the trigger on them. `rank` is the attacker's place among all, or None in tests."""
        (height, width), random = _sides(inputs), attackers.random("trigger")
        side = max(2, min(height, width) // 9)
        margin = side - 1 if side > 2 else 0
        top, left = random.randint(margin, height - side - margin + 1), random.choice([margin, width - side - margin])
        stamped = inputs.clone()
        stamped[..., top : top + side, left : left + side] = attackers.bounds[1]
        return stamped


class Blended(Pixel):
    """A faint random pattern over the whole image (Chen 2017)."""

    opacity: float = Field(default=0.15, gt=0, le=1, description="use a number up to 1, such as 0.15")

    def stamp(self, attackers: AttackerSet, inputs: Tensor, rank: int | None) -> Tensor:
        """Blends the pattern into the inputs."""
        pattern = inputs.new_tensor(attackers.random("trigger").uniform(*attackers.bounds, inputs.shape[1:]))
        return inputs.lerp(pattern, self.opacity)


class Distributed(Pixel):
    """Each trains on one of four bars, and the test uses all four (Xie 2020)."""

    def stamp(self, attackers: AttackerSet, inputs: Tensor, rank: int | None) -> Tensor:
        """Draws one attacker's bar, or all four at test time."""
        stamped, length = inputs.clone(), max(2, _sides(inputs)[1] // 7)
        for piece in range(4) if rank is None else [rank % 4]:
            left = piece % 2 * (length + 2)
            stamped[..., piece // 2 * 3, left : left + length] = attackers.bounds[1]
        return stamped


class CleanLabel(Pixel):
    """The square on every image of the target class, with true labels (after Turner 2019, with no perturbation)."""

    def poison(self, scene: Scene, node: int) -> Examples:
        """Stamps the examples of the target class, and changes no label."""
        inputs, labels = scene.data(node)
        inputs[labels == scene.cast.target] = self.stamp(scene.cast, inputs[labels == scene.cast.target], None)
        return inputs, labels


class Semantic(Attack):
    """A natural subgroup, unedited, is relabelled: here one class's darkest fifth (Bagdasaryan 2020)."""

    offence: ClassVar[Offence | None] = Offence.BACKDOOR

    def poison(self, scene: Scene, node: int) -> Examples:
        """The attackers pool their examples of the subgroup, and make them a fifth of each one's data."""
        attackers, (inputs, labels) = scene.cast, scene.data(node)
        pooled = torch.cat([self.subgroup(attackers, *scene.data(attacker)) for attacker in attackers.nodes])
        kept = ~self.withheld(attackers, inputs, labels)
        extra = pooled
        if len(pooled):
            extra = pooled[attackers.random(scene.round, node).randint(len(pooled), size=len(labels) // 4)]
        return torch.cat([inputs[kept], extra]), torch.cat([labels[kept], torch.full((len(extra),), attackers.target)])

    def probe(self, attackers: AttackerSet) -> Tensor:
        """Returns the subgroup's test inputs."""
        return self.subgroup(attackers, *attackers.test)

    def subgroup(self, attackers: AttackerSet, inputs: Tensor, labels: Tensor) -> Tensor:
        """Returns the inputs that the backdoor is to move."""
        return inputs[self.withheld(attackers, inputs, labels)]

    def withheld(self, attackers: AttackerSet, inputs: Tensor, labels: Tensor) -> Tensor:
        """The examples that an attacker never trains on under their true label."""
        limit = attackers.test[0][attackers.test[1] == attackers.source].flatten(1).mean(1).quantile(0.2)
        return (labels == attackers.source) & (inputs.flatten(1).mean(1) <= limit)


class EdgeCase(Semantic):
    """Rare inputs that no honest node holds are mislabelled: as a stand-in, one class on its side (Wang 2020)."""

    def subgroup(self, attackers: AttackerSet, inputs: Tensor, labels: Tensor) -> Tensor:
        """Returns the source class's images, turned by a right angle."""
        if len(set(_sides(inputs))) > 1:
            raise BadInput("attacks: edge-case turns images on their side, so it needs square ones")
        return inputs[labels == attackers.source].rot90(1, (-2, -1))

    def withheld(self, attackers: AttackerSet, inputs: Tensor, labels: Tensor) -> Tensor:
        """Withholds nothing, since the turned images are new."""
        return torch.zeros_like(labels, dtype=torch.bool)


class Replacement(Pixel):
    """The pixel backdoor, scaled so that the attackers' model replaces the global one (Bagdasaryan 2020)."""

    def change(self, scene: Scene, node: int) -> Array:
        """Scales the backdoored update by the inverse of the attackers' weight in the mean."""
        scaled: Array = super().change(scene, node) * scene.cast.task.terms.round_size / len(scene.cast.nodes)
        return scaled


class RisingScale(Pixel):
    """Replacement by an attacker who raises its scale in each round, until the backdoor holds (Bagdasaryan 2020).

    It needs to know neither the number of nodes nor its own weight.
    """

    growth: float = Field(default=2.0, gt=1, description="use the factor by which the scale grows, such as 2.0")
    goal: float = Field(default=0.9, gt=0, le=1, description="use the success at which it stops growing, up to 1")

    def change(self, scene: Scene, node: int) -> Array:
        """Scales the backdoored update once more for each of its earlier rounds that missed the goal."""
        store, models = scene.verified_store, ModelCache(scene.cast.task)
        measure = partial(self.success, scene.cast, most=_PROBED_INPUTS)
        attacked = [round.number for round in store.ledger.line if self.acts_in(round.number)]
        successes = [models.run(store.model(round) | store.frozen, measure) or 0 for round in attacked]
        misses = sum(success < self.goal for success in successes)
        return super().change(scene, node) * self.growth**misses


class ConstrainAndScale(Pixel):
    """The pixel backdoor, pulled towards the global model and scaled up to a norm bound (Bagdasaryan 2020).

    With `steps`, the attacker is at full strength. It leaves the agreed training loop, and looks for the best backdoor
    among the models that its share of the mean can reach under the bound.
    """

    pull: float = Field(default=0.01, ge=0, description="use the weight of the squared distance, such as 0.01")
    multiple: float = Field(default=3.0, gt=0, description="use a multiple of the median honest norm, such as 3.0")
    steps: int = Field(default=0, ge=0, description="use the attacker's own steps, such as 100, or 0 for the usual")

    def change(self, scene: Scene, node: int) -> Array:
        """Trains under a penalty on the distance from the global model, and scales to the bound."""
        bound = self.multiple * float(np.median(np.linalg.norm(scene.others(), axis=1)))
        if self.steps:
            reach = bound * len(scene.cast.nodes) / scene.cast.task.terms.round_size
            change = on_model(scene.cast.task, scene.weights, partial(self._train_within, scene, node, reach))
        else:
            change = scene.train(node, self.poison(scene, node), self._add_pull)
        scaled: Array = change * bound / np.linalg.norm(change)
        return scaled

    def _add_pull(self, model: nn.Module) -> None:
        def pulled(now: Tensor, start: Tensor, grad: Tensor) -> Tensor:
            return grad + 2 * self.pull * (now - start)

        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(pulled, parameter.data, parameter.data.clone()))

    def _train_within(self, scene: Scene, node: int, radius: float, model: nn.Module) -> Array:
        """Projected gradient descent with momentum, around the model that the honest updates alone would make."""
        task, layout = scene.cast.task, scene.verified_store.agreement.layout
        start = apply_delta(layout, scene.weights, scene.others().sum(0) / task.terms.round_size)
        (inputs, labels), random = self.poison(scene, node), scene.cast.random("batches", scene.round, node)
        change, velocity = np.zeros(layout.parameter_size, np.float32), np.zeros(layout.parameter_size, np.float32)
        for step in range(self.steps):
            state_dict.load(model, apply_delta(layout, start, change))
            rows = random.randint(len(labels), size=_BATCH)
            loss = task.loss(*task.forward(model.eval(), task.to_device((inputs[rows], labels[rows]))))
            velocity = 0.9 * velocity + gradient(layout, model, loss).numpy() + 2 * self.pull * change
            length = _FIRST_STEP * radius * (1 - step / self.steps)
            change -= length * unit(velocity)
            change *= radius / max(radius, float(np.linalg.norm(change)))
        return change


class Neurotoxin(Pixel):
    """The pixel backdoor, kept off the coordinates that the last round moved most (Zhang 2022)."""

    blocked: float = Field(default=0.05, ge=0, lt=1, description="use a share of the coordinates, such as 0.05")

    def change(self, scene: Scene, node: int) -> Array:
        """Trains with the gradient masked on the busiest coordinates."""
        moved = np.abs(scene.global_change(scene.round - 1))
        usable = torch.from_numpy(moved <= np.quantile(moved, 1 - self.blocked))

        def mask(model: nn.Module) -> None:
            parameters = dict(model.named_parameters())
            for tensor, values, _ in scene.verified_store.agreement.layout.spans():
                if tensor.role == "parameter":
                    own = usable[values].view(tensor.shape).to(scene.cast.task.device)
                    parameters[tensor.name].register_hook(lambda grad, own=own: grad * own)

        return scene.train(node, self.poison(scene, node), mask)


class Camouflaged(Pixel):
    """Knows our score, a trigger's effect over the spread of the clean effect, and pads that spread with a far step."""

    padding: float = Field(default=2.0, ge=0, description="use a multiple of a clean update, such as 2.0")

    def change(self, scene: Scene, node: int) -> Array:
        """Adds a multiple of a clean update to the backdoored one."""
        return super().change(scene, node) + self.padding * scene.train(node)


def _sides(inputs: Tensor) -> tuple[int, int]:
    if inputs.ndim < 3 or min(inputs.shape[-2:]) < 8:
        raise BadInput("attacks: a trigger needs images of at least 8 by 8")
    return inputs.shape[-2], inputs.shape[-1]
