"""A federation with no chain, store or signatures, on the real node's training and the real `compute_round`."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fedledger.aggregator.defence import Defence
from fedledger.aggregator.round import RoundResult, compute_round
from fedledger.aggregator.round_computation import RoundComputation
from fedledger.aggregator.schemes.factory import kernel_for, mechanism_for
from fedledger.algorithms.algorithm import StartingPoint
from fedledger.config.methods import Method
from fedledger.config.schema import Aggregation
from fedledger.crypto.eip712 import Domain
from fedledger.crypto.seeds import RoundSeeds, Secrets
from fedledger.errors import BadInput
from fedledger.protocol.agreement import Agreement, Policy
from fedledger.protocol.document import NO_HASH
from fedledger.protocol.layout import Weights
from fedledger.protocol.round_context import RoundContext
from fedledger.protocol.submission import Slot, Submission
from fedledger.protocol.update import Update, Updates
from fedledger.protocol.versions import PROTOCOL
from fedledger.training import state_dict
from fedledger.training.evaluation import Evaluator
from fedledger.training.randomness import seed_for
from fedledger.training.suitability import require_trainable
from fedledger.training.task import Examples, Task
from fedledger.training.trainer import Node, NothingLearned, Trainer
from fedledger.training.validation import Validation

_NOBODY = "0x" + "00" * 20
_FEWEST_EXAMPLES = 8


@dataclass(frozen=True)
class _LoneRound:
    """The inputs of a round whose whole history is the model that it starts from."""

    agreement: Agreement
    number: int
    start: Weights
    updates: Updates
    seeds: RoundSeeds
    validation: Validation | None
    total: None = None
    transcript: Weights = field(default_factory=dict)
    earlier_state: Weights = field(default_factory=dict)

    @property
    def context(self) -> RoundContext:
        members = dict.fromkeys(self.updates.nodes, _NOBODY)
        return RoundContext(self.agreement, Domain(0, _NOBODY), self.number, members, _NOBODY, NO_HASH, self)

    @property
    def history(self) -> "_LoneRound":
        return self

    @property
    def commitments(self) -> dict[int, bytes]:
        return dict.fromkeys(self.updates.nodes, bytes(32))

    @property
    def submissions(self) -> dict[int, Submission]:
        return {
            node: Submission(Slot(self.context.domain, self.number, node), self.updates[row], b"", b"")
            for row, node in enumerate(self.updates.nodes)
        }

    def epsilon(self, included: Collection[int]) -> int:
        raise NotImplementedError("a lone round keeps no account of privacy")

    def model(self, round: int) -> Weights:
        return self.start

    def parent(self, round: int) -> int:
        return 0

    def turns(self, node: int) -> list[int]:
        return []

    def update(self, round: int, node: int) -> None:
        return None


class InMemoryFederation:
    """Trains a task's nodes under its privacy and protections, and combines their updates by the plain mean.

    Under secure aggregation the sum is the same, so it is computed in the clear.
    """

    def __init__(self, task: Task) -> None:
        stateful = task.terms.training.stateful_keys
        if stateful:
            raise BadInput(f"training.{stateful[0]}: this experiment keeps no state at the sites; remove it")
        self.task = task
        self._model = state_dict.starting_model(task)
        self.layout, self.start, self._frozen = state_dict.split(self._model)
        require_trainable(task, self._model)
        self._trainer = Trainer(task, self.layout, self._frozen)
        self._terms = task.terms.model_copy(update={"aggregation": Aggregation(rule=Method(use="mean"))})
        self._computation = self._new_computation()

    def defence(self) -> Defence:
        """Returns the plain mean, with Fed-SMP's mask if the terms have one."""
        return Defence.of(self._terms, None)

    def examples(self, node: int) -> Examples:
        """Returns a node's own inputs and classes, before any protection."""
        return self.classified(self._built(node), f"at node {node}")

    def classified(self, dataset: Any, where: str) -> Examples:
        """Returns a data set as inputs and classes, and refuses one of another kind."""
        examples = None if dataset is None or self.task.has("collate") else self.task.pairs(dataset)
        if examples is not None:
            inputs, labels = examples
            if labels.ndim == 1 and not labels.is_floating_point() and len(labels) >= _FEWEST_EXAMPLES:
                return inputs.float(), labels.long()
        raise BadInput(
            f"task: this experiment needs at least {_FEWEST_EXAMPLES} examples {where}, each a float tensor and a "
            "class, and no collate()"
        )

    @cached_property
    def datasets(self) -> list[Any]:
        """What each node trains on."""
        return [self._trainer.protected(self._built(node)) for node in range(self.task.terms.nodes)]

    def update(self, node: int, round: int, dataset: Any, weights: Weights) -> Update:
        """Returns a node's update from training on a data set. One that learns nothing is all zeros."""
        try:
            return self._trainer.fit(Node(self.task, node, None, round), dataset, weights)
        except NothingLearned:
            return Update.quantise(self.layout, np.zeros(self.layout.size, np.float32))

    def computed(self, updates: dict[int, Update], weights: Weights, round: int) -> RoundResult:
        """Computes a round that started from these weights, with noise that is never drawn twice."""
        seeds = Secrets.generate(self.task.terms.seed).of_round(round, 0)
        stacked = Updates.stack(self.layout, updates)
        inputs = _LoneRound(self._computation.agreement, round, weights, stacked, seeds, self._validation)
        return compute_round(self._computation, inputs)

    def next_model(self, updates: dict[int, Update], weights: Weights, round: int) -> Weights:
        """Returns the model after a round."""
        return self.computed(updates, weights, round).model

    def final_model(self) -> Weights:
        """Runs every round with every node, and returns the last model."""
        weights = self.start
        for round in range(1, self.task.terms.rounds + 1):
            updates = {node: self.update(node, round, data, weights) for node, data in enumerate(self.datasets)}
            weights = self.next_model(updates, weights, round)
        return weights

    def metrics(self, weights: Weights) -> dict[str, float | None]:
        """Measures a model on the task's test set."""
        return self._evaluator.metrics(weights)

    def accuracy_of(self, weights: Weights) -> float:
        """Returns a model's test accuracy, and refuses a task that has none."""
        accuracy = self.metrics(weights).get("accuracy")
        if accuracy is None:
            raise BadInput("task: this experiment compares accuracies; add a test_dataset() with classes")
        return accuracy

    def random(self, *labels: object) -> np.random.RandomState:
        """Returns a generator that depends only on the run's seed and the labels."""
        return np.random.RandomState(seed_for(self.task.terms.seed, "leakage", *labels))

    def _built(self, node: int) -> Any:
        return self._trainer.built(Node(self.task, node, self.task.config.data_of(node), 1))

    def _new_computation(self) -> RoundComputation:
        defence = self.defence()
        agreement = Agreement(
            protocol=PROTOCOL,
            terms=self._terms,
            code=NO_HASH,
            validation=NO_HASH,
            layout=self.layout,
            first_model_file=NO_HASH,
            frozen_file=None,
            policy=Policy(),
            mechanism=mechanism_for(self._terms, StartingPoint(self.layout, self.start)),
            kernel=kernel_for(self._terms, defence),
            auditors_close_windows=False,
        )
        return RoundComputation(agreement, defence)

    @cached_property
    def _validation(self) -> Validation | None:
        return Validation(self.task, self.start | self._frozen) if self._computation.defence.uses_validation else None

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.task, self._frozen)
