"""The base class of simulated attacks on a federation, and what an attacker knows in a round."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedledger.config.methods import Section
from fedledger.config.schema import MAX_ROUNDS
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import BadInput
from fedledger.protocol.layout import Array, Weights, parameters_of
from fedledger.protocol.round_record import Offence
from fedledger.training.randomness import seed_for
from fedledger.training.task import Examples, Task
from fedledger.training.trainer import NothingLearned, Trainer


class AttackerSet:
    """The nodes that attack in one run, and the classes that they aim at. No screen is given this."""

    def __init__(self, task: Task, hostile: int | list[int]) -> None:
        """`hostile` is the number of attackers, which the seed then picks, or their indices."""
        self.task = task
        random = np.random.RandomState(seed_for(task.terms.seed, "cast"))
        order = random.permutation(task.terms.nodes).tolist()
        self.nodes: list[int] = order[:hostile] if isinstance(hostile, int) else hostile
        self.victim: int = next((node for node in reversed(order) if node not in self.nodes), order[-1])
        self._draw = random.randint(2**31)

    @cached_property
    def test(self) -> Examples:
        """The task's test inputs and labels."""
        return examples_of(self.task, self.task.shared_dataset("test_dataset"))

    @cached_property
    def classes(self) -> int:
        """The number of classes."""
        return int(self.test[1].max()) + 1

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value of any test input."""
        return float(self.test[0].min()), float(self.test[0].max())

    @property
    def target(self) -> int:
        """The class into which a targeted attack moves inputs."""
        return self._draw % self.classes

    @property
    def source(self) -> int:
        """The class whose inputs a targeted attack moves. It is never the target."""
        return (self.target + 1 + self._draw // self.classes % (self.classes - 1)) % self.classes

    def random(self, *labels: object) -> np.random.RandomState:
        """Returns a generator that depends only on the run's seed and the labels."""
        return np.random.RandomState(seed_for(self._draw, *labels))


@dataclass
class Scene:
    """One round as the attackers see it: the global models, their own data, and the honest updates.

    `honest` holds this round's honest changes to the parameters. `shared` is where attackers leave a change for each
    other, by node.
    """

    cast: AttackerSet
    trainer: Trainer
    verified_store: VerifiedStore
    round: int
    honest: list[Array] = field(default_factory=list)
    shared: dict[int, Array] = field(default_factory=dict)

    def data(self, node: int) -> Examples:
        """Returns a node's own inputs and classes."""
        return examples_of(self.cast.task, self.dataset(node))

    def dataset(self, node: int) -> Any:
        """Returns a node's data set, as the task built it."""
        return self._own(node)[1]

    @property
    def weights(self) -> Weights:
        """The model that the round starts from, frozen tensors too."""
        return self.verified_store.model(self.verified_store.parent(self.round)) | self.verified_store.frozen

    def train(
        self, node: int, examples: Examples | None = None, prepare: Callable[[nn.Module], None] = lambda _: None
    ) -> Array:
        """Returns the change to the parameters from ordinary local training, on `examples` or the node's own data.

        `prepare` is given the model before training starts.
        """
        own, dataset = self._own(node)
        update = self.trainer.fit(own, dataset if examples is None else TensorDataset(*examples), self.weights, prepare)
        return update.parameters(self.verified_store.agreement.layout)

    def others(self) -> Array:
        """Returns the round's honest updates, one a row. With fewer than two, the attacker abstains."""
        if len(self.honest) < 2:
            raise NothingLearned("this attack needs two honest updates to work from")
        return np.array(self.honest)

    def global_change(self, round: int) -> Array:
        """What a round did to the parameters; zeros before the first."""
        return self._parameters(max(round, 0)) - self._parameters(max(round - 1, 0))

    def noise(self, node: int) -> Array:
        """Returns standard Gaussian noise as long as an update, fixed for this node and round."""
        size = self.verified_store.agreement.layout.parameter_size
        return self.cast.random("noise", self.round, node).standard_normal(size).astype(np.float32)

    def _parameters(self, round: int) -> Array:
        return parameters_of(self.verified_store.agreement.layout, self.verified_store.model(round))

    def _own(self, node: int) -> tuple[Any, Any]:
        return self.trainer.dataset(node, self.cast.task.config.data_of(node), self.round)


class Attack(Section):
    """A simulated attack, wrapped around ordinary nodes.

    Its fields are its settings in a grid. The first line of a subclass's docstring names its paper.
    """

    # The offence that its attackers should be penalised for. Poisoning has none: it costs only weight.
    offence: ClassVar[Offence | None] = None
    # Attackers that are only unusual, and must never be penalised.
    innocent: ClassVar[bool] = False

    start: int = Field(default=1, ge=1, description="use the first round of the attack, from 1")
    period: int = Field(default=0, ge=0, description="use the rounds on and then off, or 0 to stay on")
    last: int = Field(default=MAX_ROUNDS, ge=1, description="use the last round of the attack, from 1")

    def acts_in(self, round: int) -> bool:
        """Whether the attack is on in a round."""
        paused = self.period > 0 and (round - self.start) // self.period % 2 == 1
        return self.start <= round <= self.last and not paused

    def change(self, scene: Scene, node: int) -> Array:
        """What an attacker sends as its change to the parameters."""
        return scene.train(node, self.poison(scene, node))

    def poison(self, scene: Scene, node: int) -> Examples | None:
        """What an attacker trains on, if not its own data."""
        return None

    def probe(self, attackers: AttackerSet) -> Tensor | None:
        """Test inputs that the attack wants the model to put in the target class."""
        return None

    def target(self, attackers: AttackerSet) -> int:
        """Returns the class that the attack wants for its probe."""
        return attackers.target

    @torch.no_grad()
    def success(self, attackers: AttackerSet, model: nn.Module, most: int | None = None) -> float | None:
        """The share of the probe, or of its first few, that a model puts in the target class."""
        probe = self.probe(attackers)
        if probe is None or not len(probe):
            return None
        probe, target, task = probe[:most], self.target(attackers), attackers.task
        hits = 0
        for inputs in probe.split(512):
            batch = task.to_device((inputs, torch.full((len(inputs),), target)))
            hits += int((task.forward(model.eval(), batch)[0].argmax(1) == target).sum())
        return hits / len(probe)


def examples_of(task: Task, dataset: Any) -> Examples:
    """Returns a whole data set as inputs and classes, and refuses one of another kind."""
    examples = None if dataset is None else task.pairs(dataset)
    if examples is None or examples[1].is_floating_point():
        raise BadInput(
            "attacks: one that changes data needs a test set, and examples that are a float tensor and a class"
        )
    return examples
