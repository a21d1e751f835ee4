"""A small federation under one defence, in memory, on the real node's training and the real clipping and noise."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedledger.aggregator.rules.mean import Mean
from fedledger.aggregator.screens import sparse_mask
from fedledger.config.methods import Section
from fedledger.errors import BadInput
from fedledger.kernels.aggregate import Aggregate, combine, noisy_mean, private_clips
from fedledger.kernels.model_step import next_model
from fedledger.privacy.accounting import RATE_BITS, CentralDpMechanism
from fedledger.protocol.layout import Array, Weights, apply_delta, parameters_of
from fedledger.protocol.update import Update, Updates
from fedledger.training import state_dict
from fedledger.training.devices import place_model
from fedledger.training.evaluation import Evaluator
from fedledger.training.randomness import seed_for
from fedledger.training.suitability import require_trainable
from fedledger.training.task import Examples, Task
from fedledger.training.trainer import Node, NothingLearned, Trainer
from fedledger.training.validation import Validation

VICTIM = 0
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


class LeakageSimulator:
    """A federation in memory, whose first node is the victim of privacy attacks.

    The attacker is the aggregator or, under central privacy, another member.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        model = state_dict.starting_model(task)
        self.layout, self.start, self._frozen = state_dict.split(model)
        require_trainable(task, model)
        self._mechanism = CentralDpMechanism.for_terms(task.terms, parameters_of(self.layout, self.start))
        self._trainer = Trainer(task, self.layout, self._frozen)
        self._model = place_model(model, task.device).eval()
        self._histories: dict[int, ObservedModels] = {}
        self.victim = self.examples(VICTIM)
        self.low, self.high = float(self.victim[0].min()), float(self.victim[0].max())

    def examples(self, node: int) -> Examples:
        """Returns a node's own inputs and classes, before any protection."""
        dataset = self._trainer.built(Node(self.task, node, self.task.config.data_of(node), 1))
        examples = None if dataset is None or self.task.has("collate") else self.task.pairs(dataset)
        if examples is None or examples[1].is_floating_point() or examples[1].ndim != 1 or len(examples[1]) < 8:
            raise BadInput(
                f"task: the leakage lab needs at least 8 examples at node {node}, each a float tensor and a class, "
                "and no collate()"
            )
        return examples[0].float(), examples[1].long()

    def protect(self, examples: Examples) -> Any:
        """Returns the data set that a node with these examples trains on."""
        return self._trainer.protected(TensorDataset(*examples))

    def model(self, weights: Weights) -> nn.Module:
        """Loads the weights into the one shared module, which is in eval mode, and returns it."""
        state_dict.load(self._model, weights)
        return self._model

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """Returns a model's class scores, on the CPU."""
        batch = self.task.to_device((inputs, torch.zeros(len(inputs), dtype=torch.long)))
        logits: Tensor = self.task.forward(model, batch)[0].float().cpu()
        return logits

    def trained(self, model: nn.Module) -> list[nn.Parameter]:
        """Returns the parameters that train, in the order of an update."""
        return [model.get_parameter(tensor.name) for tensor in self.layout.tensors if tensor.role == "parameter"]

    def update(self, node: int, round: int, dataset: Any, weights: Weights) -> Update:
        """Returns a node's update from training on a data set. One that learns nothing is all zeros."""
        try:
            return self._trainer.fit(Node(self.task, node, None, round), dataset, weights)
        except NothingLearned:
            return Update.quantise(self.layout, np.zeros(self.layout.size, np.float32))

    def observed(self, update: Update, weights: Weights) -> Array:
        """Returns the change to the parameters that the attacker sees of the victim's update.

        Under central privacy, this is what a member who knew every other update would be left with.
        """
        if self._mechanism is None:
            return update.parameters(self.layout)
        scale = self._mechanism.divisor / 2**RATE_BITS
        change: Array = self.combined({VICTIM: update}, weights).floats()[: self.layout.parameter_size] * scale
        return change.astype(np.float32)

    def combined(self, by_node: dict[int, Update], weights: Weights) -> Aggregate:
        """Returns the aggregate of a round that started from these weights."""
        updates, mechanism, kept = Updates.stack(self.layout, by_node), self._mechanism, None
        if mechanism is None:
            return combine(updates, Mean().recipe(updates, [1] * len(updates)))
        share = self.task.terms.kept_share
        if share < 1:
            best = sparse_mask.strongest(self._validation.energy(self.layout, weights), share)
            kept = sparse_mask.with_buffers(self.layout, best)
            updates = updates.within(kept)
        return noisy_mean(updates, private_clips(updates, mechanism), mechanism, secrets.token_bytes(32), kept)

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
        datasets = [self.protect((self.victim[0][history.members], self.victim[1][history.members])), *self._others]
        for round in range(1, rounds + 1):
            weights = tamper(history.final, rounds - round)
            updates = {node: self.update(node, round, dataset, weights) for node, dataset in enumerate(datasets)}
            history.final = next_model(weights, self.combined(updates, weights))
            sent = updates[VICTIM]
            own = history.final if self._mechanism else apply_delta(self.layout, weights, self.observed(sent, weights))
            history.seen = [*history.seen, own][-_WATCHED_ROUNDS:]
        return history

    def accuracy(self) -> float | None:
        """Returns the test accuracy of the attacked run's final model."""
        return Evaluator(self.task, self._frozen).metrics(self.history().final).get("accuracy")

    def random(self, *labels: object) -> np.random.RandomState:
        """Returns a generator that depends only on the run's seed and the labels."""
        return np.random.RandomState(seed_for(self.task.terms.seed, "leakage", *labels))

    def scaled(self, inputs: Tensor) -> Tensor:
        """Maps the range of the victim's inputs to 0 to 1."""
        return ((inputs - self.low) / (self.high - self.low or 1)).nan_to_num().clamp(0, 1)

    @cached_property
    def _validation(self) -> Validation:
        return Validation(self.task, self.start | self._frozen)

    @cached_property
    def _others(self) -> list[Any]:
        return [self.protect(self.examples(node)) for node in range(1, self.task.terms.nodes)]
