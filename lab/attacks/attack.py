"""What a simulated cheater is, and what it knows. It is wrapped around an ordinary node."""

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
    """Who plays the attack's part in one run, and on which class. No screen is given this."""

    def __init__(self, task: Task, players: int | list[int]) -> None:
        """`players` is their number, or their indices."""
        self.task = task
        random = np.random.RandomState(seed_for(task.terms.seed, "cast"))
        order = random.permutation(task.terms.nodes).tolist()
        self.players: list[int] = order[:players] if isinstance(players, int) else players
        self.victim: int = next((node for node in reversed(order) if node not in self.players), order[-1])
        self._draw = random.randint(2**31)

    @cached_property
    def test(self) -> Examples:
        return examples_of(self.task, self.task.shared_dataset("test_dataset"))

    @cached_property
    def classes(self) -> int:
        return int(self.test[1].max()) + 1

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return float(self.test[0].min()), float(self.test[0].max())

    @property
    def target(self) -> int:
        return self._draw % self.classes

    @property
    def source(self) -> int:
        return (self.target + 1 + self._draw // self.classes % (self.classes - 1)) % self.classes

    def random(self, *labels: object) -> np.random.RandomState:
        return np.random.RandomState(seed_for(self._draw, *labels))


@dataclass
class Scene:
    """One round, as the players see it: the models, their own data and, at worst, the others' updates."""

    cast: AttackerSet
    trainer: Trainer
    verified_store: VerifiedStore
    round: int
    honest: list[Array] = field(default_factory=list)
    played: dict[int, Array] = field(default_factory=dict)

    def data(self, node: int) -> Examples:
        return examples_of(self.cast.task, self.dataset(node))

    def dataset(self, node: int) -> Any:
        return self._own(node)[1]

    @property
    def weights(self) -> Weights:
        """The model that the round starts from, frozen tensors too."""
        return self.verified_store.model(self.verified_store.parent(self.round)) | self.verified_store.frozen

    def train(
        self, node: int, examples: Examples | None = None, prepare: Callable[[nn.Module], None] = lambda _: None
    ) -> Array:
        """The change to the parameters that the ordinary local loop gives."""
        own, dataset = self._own(node)
        update = self.trainer.fit(own, dataset if examples is None else TensorDataset(*examples), self.weights, prepare)
        return update.parameters(self.verified_store.agreement.layout)

    def others(self) -> Array:
        if len(self.honest) < 2:
            raise NothingLearned("this attack needs two honest updates to work from")
        return np.array(self.honest)

    def global_change(self, round: int) -> Array:
        """What a round did to the parameters; zeros before the first."""
        return self._parameters(max(round, 0)) - self._parameters(max(round - 1, 0))

    def noise(self, node: int) -> Array:
        size = self.verified_store.agreement.layout.parameter_size
        return self.cast.random("noise", self.round, node).standard_normal(size).astype(np.float32)

    def _parameters(self, round: int) -> Array:
        return parameters_of(self.verified_store.agreement.layout, self.verified_store.model(round))

    def _own(self, node: int) -> tuple[Any, Any]:
        return self.trainer.dataset(node, self.cast.task.config.data_of(node), self.round)


class Attack(Section):
    """Its fields are its settings in a grid. The first line of a subclass's docstring names its paper."""

    # The offence that its players should be penalised for. Poisoning has none: it costs only weight.
    offence: ClassVar[Offence | None] = None
    # Players that are only unusual, and must never be penalised.
    innocent: ClassVar[bool] = False

    start: int = Field(default=1, ge=1, description="use the first round of the attack, from 1")
    period: int = Field(default=0, ge=0, description="use the rounds on and then off, or 0 to stay on")
    last: int = Field(default=MAX_ROUNDS, ge=1, description="use the last round of the attack, from 1")

    def acts_in(self, round: int) -> bool:
        return self.start <= round <= self.last and not (self.period and (round - self.start) // self.period % 2)

    def change(self, scene: Scene, node: int) -> Array:
        """What a player sends as its change to the parameters."""
        return scene.train(node, self.poison(scene, node))

    def poison(self, scene: Scene, node: int) -> Examples | None:
        """What a player trains on, if not its own data."""
        return None

    def probe(self, cast: AttackerSet) -> Tensor | None:
        """Test inputs that the attack wants the model to put in the target class."""
        return None

    def target(self, cast: AttackerSet) -> int:
        return cast.target

    @torch.no_grad()
    def success(self, cast: AttackerSet, model: nn.Module, most: int | None = None) -> float | None:
        """The share of the probe, or of its first few, that a model puts in the target class."""
        if (probe := self.probe(cast)) is None or not len(probe := probe[:most]):
            return None
        target, task = self.target(cast), cast.task
        batches = (task.to_device((inputs, torch.full((len(inputs),), target))) for inputs in probe.split(512))
        return sum(int((task.forward(model.eval(), it)[0].argmax(1) == target).sum()) for it in batches) / len(probe)


def examples_of(task: Task, dataset: Any) -> Examples:
    if dataset is not None and (examples := task.pairs(dataset)) and not examples[1].is_floating_point():
        return examples
    raise BadInput("attacks: one that changes data needs a test set, and examples that are a float tensor and a class")
