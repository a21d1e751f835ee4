"""A small federation under one defence, whose first node is the victim of privacy attacks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedledger.config.methods import Section
from fedledger.lab import model_internals
from fedledger.lab.in_memory import InMemoryFederation
from fedledger.privacy.accounting import RATE_BITS, CentralDpMechanism
from fedledger.protocol.layout import Array, Weights, apply_delta
from fedledger.protocol.update import Update
from fedledger.training import state_dict
from fedledger.training.devices import place_model
from fedledger.training.task import Examples, Task

VICTIM = 0
# The node whose examples an attacker holds as its own.
ATTACKER = 1
_WATCHED_ROUNDS = 5


@dataclass(frozen=True)
class Leak:
    """What an attack got. `pictures` holds the originals and what it made of them, scaled from 0 to 1."""

    figures: dict[str, float]
    pictures: tuple[Array, Array] | None = None


class PrivacyAttack(Section):
    """An attack on privacy. Its fields are its settings, and its docstring's first line names its paper."""

    def run(self, simulator: "LeakageSimulator") -> Leak:
        """Attacks the simulator's victim, and scores the result."""
        raise NotImplementedError


@dataclass
class ObservedModels:
    """What an attacker saw of one run.

    `members` is true for the victim's examples that it trained on. `seen` holds the victim's model after each of the
    last few rounds, as far as the attacker can tell it.
    """

    members: Tensor
    final: Weights
    seen: list[Weights] = field(default_factory=list)


class LeakageSimulator(InMemoryFederation):
    """A federation in memory, and what an attacker sees of its victim.

    The attacker is the aggregator or, under central privacy, another member.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._model = place_model(self._model, task.device).eval()
        self._histories: dict[int, ObservedModels] = {}
        self.victim = self.examples(VICTIM)
        self.low, self.high = float(self.victim[0].min()), float(self.victim[0].max())

    def protect(self, examples: Examples) -> Any:
        """Returns the data set that a node with these examples trains on."""
        return self._trainer.protected(TensorDataset(*examples))

    @cached_property
    def classes(self) -> int:
        """The number of the model's outputs."""
        return self.logits(self._model, self.victim[0][:1]).shape[1]

    def model(self, weights: Weights) -> nn.Module:
        """Loads the weights into the one shared module, which is in eval mode, and returns it."""
        state_dict.load(self._model, weights)
        return self._model

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """Returns a model's class scores, on the CPU."""
        return model_internals.logits(self.task, model, inputs)

    def gradient(self, model: nn.Module, inputs: Tensor, labels: Tensor, differentiable: bool = False) -> Tensor:
        """Returns the gradient of the cross-entropy, in the order of an update. Labels may be probabilities."""
        loss = nn.functional.cross_entropy(self.logits(model, inputs), labels)
        return model_internals.gradient(self.layout, model, loss, differentiable)

    def observed(self, dataset: Any, round: int, weights: Weights) -> Array:
        """Returns the change to the parameters that the attacker sees, when the victim trains on a data set.

        Under secure aggregation that is the sum of all nodes' updates. Under central privacy it is what a member who
        knew every other update would be left with.
        """
        if self.task.terms.capabilities.hides_updates:
            updates = self._updates([dataset, *self.datasets[1:]], round, weights)
            total: Array = np.sum([update.parameters(self.layout) for update in updates.values()], axis=0)
            return total
        update, budget = self.update(VICTIM, round, dataset, weights), self._computation.agreement.budget
        if not isinstance(budget, CentralDpMechanism):
            return update.parameters(self.layout)
        mean = self.computed({VICTIM: update}, weights, round).aggregate.floats()[: self.layout.parameter_size]
        return np.asarray(mean * (budget.divisor / 2**RATE_BITS), np.float32)

    def history(self, draw: int = 0) -> ObservedModels:
        """Returns a cached run. Draw 0 is the one that is attacked, and the others are the attacker's shadow runs."""
        if draw not in self._histories:
            self._histories[draw] = self.federate(draw)
        return self._histories[draw]

    def federate(
        self, draw: int, tamper: Callable[[Weights, int], Weights] = lambda weights, _: weights
    ) -> ObservedModels:
        """Runs every round, with the victim training on a random half of its examples.

        Each pair of shadow runs takes opposite halves. `tamper` is given each round's weights and the rounds left.
        """
        half = self.random("half", (draw + 1) // 2).permutation(len(self.victim[1])) % 2 == draw % 2
        history, rounds = ObservedModels(torch.from_numpy(half), self.start), self.task.terms.rounds
        members = self.protect((self.victim[0][history.members], self.victim[1][history.members]))
        capabilities = self.task.terms.capabilities
        for round in range(1, rounds + 1):
            weights = tamper(history.final, rounds - round)
            updates = self._updates([members, *self.datasets[1:]], round, weights)
            history.final = seen = self.next_model(updates, weights, round)
            if not (capabilities.hides_updates or capabilities.conceals_contributions):
                seen = apply_delta(self.layout, weights, updates[VICTIM].parameters(self.layout))
            history.seen = [*history.seen, seen][-_WATCHED_ROUNDS:]
        return history

    def accuracy(self) -> float | None:
        """Returns the test accuracy of the attacked run's final model."""
        return self.metrics(self.history().final).get("accuracy")

    def scaled(self, inputs: Tensor) -> Tensor:
        """Maps the range of the victim's inputs to 0 to 1."""
        return ((inputs - self.low) / (self.high - self.low or 1)).nan_to_num().clamp(0, 1)

    def _updates(self, datasets: list[Any], round: int, weights: Weights) -> dict[int, Update]:
        return {node: self.update(node, round, dataset, weights) for node, dataset in enumerate(datasets)}
