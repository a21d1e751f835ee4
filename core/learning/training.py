"""One node's turn: from the round's weights to its update."""

import copy
from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from fedledger.accounting import Allowance
from fedledger.errors import Failure
from fedledger.layout import Array, Layout, Weights
from fedledger.learning import features, state
from fedledger.learning.cleansing import cleanser_of
from fedledger.learning.evaluation import Evaluator, error_rates
from fedledger.learning.optimising import default_loop
from fedledger.learning.protections import protections_of
from fedledger.learning.protections.protection import Lesson
from fedledger.learning.randomness import seed_everything, seed_for
from fedledger.learning.suitability import require_trainable
from fedledger.learning.task import Task
from fedledger.learning.threads import one_thread
from fedledger.learning.workbench import Workbench
from fedledger.model import same_bits
from fedledger.notes import Moments, Notes
from fedledger.update import Update

# Past this share of the machine's memory in use, a data set is built again for each turn.
_MEMORY_PERCENT = 60


class NothingLearned(Failure):
    """The node has no data, or its data changed nothing."""


class Node:
    """What the task's functions are told about the node that they run on."""

    def __init__(self, task: Task, index: int, data: Path | None, round: int) -> None:
        self.index = index
        self.count = task.terms.nodes
        self.device = task.device
        self.params = copy.deepcopy(task.terms.params)
        self.data = data
        self._run_seed = task.terms.seed
        self._round = round
        self._round_was_read = False

    @property
    def round(self) -> int:
        self._round_was_read = True
        return self._round

    @property
    def seed(self) -> int:
        return seed_for(self._run_seed, "node", self.round, self.index)


class Trainer:
    """Trains for any number of nodes, one at a time."""

    def __init__(self, task: Task, layout: Layout, frozen: Weights) -> None:
        self._task = task
        self._layout = layout
        self._frozen = frozen
        self._allowance = Allowance.for_terms(task.terms)
        self._protections = protections_of(task.terms)
        self._bench = Workbench(task, reorder=not task.has("train"))
        self._cleanser = cleanser_of(task.terms)
        self._checked = False
        self._kept: dict[int, tuple[Node, Any]] = {}

    def turn(
        self, index: int, data: Path | None, round: int, weights: Weights, pooled: Moments | None
    ) -> tuple[Update, Notes | None]:
        """`pooled` is the federation's features. Until there are any, a node normalises by its own."""
        task, layout, counted = self._task, self._layout, self._task.terms.aggregation.examples_cap
        if not (layout.features or counted or task.has("holdout")):
            return self.train(index, data, round, weights), None
        node, dataset = self.dataset(index, data, round)
        _require_data(dataset)
        with task.blamed("describing dataset() and holdout()"), one_thread():
            own = features.moments(task, dataset, layout.features.shape) if layout.features and not pooled else None
            held = task.call("holdout", node) if task.has("holdout") else None
            notes = Notes(
                examples=len(dataset) if counted else None,
                holdout=None if _empty(held) else Evaluator(task, self._frozen, held).metrics(weights),
                features=own,
            )
        return self.train(index, data, round, weights, pooled or own), notes

    def train(
        self, index: int, data: Path | None, round: int, weights: Weights, moments: Moments | None = None
    ) -> Update:
        prepare = partial(features.write, features=moments) if moments else None
        return self.fit(*self.dataset(index, data, round), weights, prepare)

    def fit(
        self, node: Node, dataset: Any, weights: Weights, prepare: Callable[[nn.Module], None] | None = None
    ) -> Update:
        """`prepare` sees the model before it trains."""
        task = self._task
        _require_data(dataset)
        given = weights | self._frozen

        def turn(model: nn.Module) -> tuple[Array, bool]:
            if not self._checked:
                require_trainable(task, model)
                self._checked = True
            # Half-precision weights start from a rounding of the master's, and the change is taken from there.
            held = state.tensors(model)
            before = {name: state.master(it) if it.element_size() < 4 else given[name] for name, it in held.items()}
            if prepare:
                prepare(model)
            start = {name: it.detach().clone() for name, it in model.named_parameters()} if self._protections else {}
            lesson = Lesson(task, self._layout, model.train(), dataset, start)
            parameters = [it for it in held.values() if isinstance(it, nn.Parameter)]
            versions = [it._version for it in parameters]
            seed_everything(node.seed)
            self._learn(lesson, node)
            stepped = versions != [it._version for it in parameters]
            worked = stepped or not task.has("train") or any(it.grad is not None for it in parameters)
            return self._change(lesson, before), worked

        # On one thread, so that a node's bits do not depend on how many cores its machine has.
        with task.blamed("training"), one_thread():
            change, worked = self._bench.run(given, turn)
        update = Update.quantise(self._layout, change)
        # Training changes nothing where the model fits perfectly. Sent, that would count as free-riding.
        if worked and not update.values[: self._layout.parameter_size].any():
            raise NothingLearned("training changed no parameter")
        return update

    def dataset(self, index: int, data: Path | None, round: int) -> tuple[Node, Any]:
        """Built once, unless building it looked at the round."""
        if index in self._kept:
            self._kept[index][0]._round = round
            return self._kept[index]
        node = Node(self._task, index, data, round)
        dataset = self.protected(self.built(node))
        if not node._round_was_read and psutil.virtual_memory().percent < _MEMORY_PERCENT:
            self._kept[index] = node, dataset
        return node, dataset

    def errors(self, index: int, data: Path | None, round: int, weights: Weights) -> Array | None:
        """A model's error rates on a node's own data."""
        rates = partial(error_rates, self._task, self.dataset(index, data, round)[1])
        with self._task.blamed("judging the model on dataset()"), one_thread():
            return self._bench.run(weights | self._frozen, rates)

    def built(self, node: Node) -> Any:
        seed_everything(seed_for(self._task.terms.seed, "dataset", node.index))
        return self._task.call("dataset", node)

    def protected(self, dataset: Any) -> Any:
        if self._cleanser and not _empty(dataset):
            with self._task.blamed("cleansing dataset()"), one_thread():
                dataset = self._cleanser.cleansed(self._task, dataset)
        for protection in () if _empty(dataset) else self._protections:
            with self._task.blamed("reading dataset()"), one_thread():
                dataset = protection.data(self._task, dataset)
        return dataset

    def _learn(self, lesson: Lesson, node: Node) -> None:
        if self._allowance:
            # Imported here, since Opacus takes seconds to load.
            from fedledger.learning.private_loop import train_privately

            train_privately(self._task, self._allowance, lesson.model, lesson.dataset, node.round)
        elif self._task.has("train"):
            self._task.call("train", lesson.model, lesson.dataset, node)
        else:

            def protect(batch: Any) -> None:
                for protection in self._protections:
                    protection.gradients(lesson, batch)

            default_loop(self._task, lesson.model, lesson.dataset, node.round, protect)

    def _change(self, lesson: Lesson, before: Weights) -> Array:
        after = state.weights_of(lesson.model, copy=False)
        if not same_bits(*({name: side[name] for name in self._frozen} for side in (before, after))):
            raise Failure("training changed a frozen parameter, which never travels; make it a buffer")
        change = state.change(self._layout, before, after)
        for protection in self._protections:
            protection.update(lesson, change)
        return change


def _empty(dataset: Any) -> bool:
    return dataset is None or (isinstance(dataset, Sized) and len(dataset) == 0)


def _require_data(dataset: Any) -> None:
    if _empty(dataset):
        raise NothingLearned("it has no data")
