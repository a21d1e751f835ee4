"""One node's turn: from the round's weights to its update."""

import copy
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from fedledger.errors import Failure
from fedledger.layout import Layout, Weights
from fedledger.learning import state
from fedledger.learning.task import Task, seed_everything, seed_for
from fedledger.learning.threads import one_thread
from fedledger.model import same_bits
from fedledger.update import Update

# Past this share of the machine's memory in use, a data set is built again for each turn.
_MEMORY_PERCENT = 60


class NothingLearned(Failure):
    """The node has no data, or its data changed nothing."""


class Node:
    """What the task's functions are told about the node that they run on."""

    def __init__(self, task: Task, index: int, data: Path | None) -> None:
        self.index = index
        self.count = task.terms.nodes
        self.device = task.device
        self.params = copy.deepcopy(task.terms.params)
        self.data = data
        self._run_seed = task.terms.seed
        self._round = 0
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
        self._kept: dict[int, tuple[Node, Any]] = {}

    def train(self, index: int, data: Path | None, round: int, weights: Weights) -> Update:
        return self.fit(*self.dataset(index, data, round), weights)

    def fit(
        self, node: Node, dataset: Any, weights: Weights, prepare: Callable[[nn.Module], None] = lambda model: None
    ) -> Update:
        """`prepare` sees the model before it trains."""
        task = self._task
        if dataset is None or (isinstance(dataset, Sized) and len(dataset) == 0):
            raise NothingLearned("it has no data")

        def turn(model: nn.Module) -> tuple[Weights, Weights, bool]:
            # Half-precision weights start from a rounding of the master's, and the change is taken from there.
            before = self._snapshot(model)
            prepare(model)
            versions = [parameter._version for parameter in model.parameters()]
            seed_everything(node.seed)
            if task.has("train"):
                task.call("train", model.train(), dataset, node)
            else:
                self._default_loop(model.train(), dataset)
            stepped = versions != [parameter._version for parameter in model.parameters()]
            worked = stepped or not task.has("train") or any(it.grad is not None for it in model.parameters())
            return before, self._snapshot(model), worked

        # On one thread, so that a node's bits do not depend on how many cores its machine has.
        with task.blamed("training"), one_thread():
            before, after, worked = state.on_model(task, weights | self._frozen, turn, reorder=not task.has("train"))
        if not same_bits(*({name: side[name] for name in self._frozen} for side in (before, after))):
            raise Failure("training changed a frozen parameter, which never travels; make it a buffer")
        update = Update.quantise(self._layout, state.change(self._layout, before, after))
        # Training changes nothing where the model fits perfectly. Sent, that would count as free-riding.
        if worked and not update.values[: self._layout.parameter_size].any():
            raise NothingLearned("training changed no parameter")
        return update

    def dataset(self, index: int, data: Path | None, round: int) -> tuple[Node, Any]:
        """Built once, unless building it looked at the round."""
        if index in self._kept:
            self._kept[index][0]._round = round
            return self._kept[index]
        node = Node(self._task, index, data)
        node._round = round
        seed_everything(seed_for(self._task.terms.seed, "dataset", index))
        dataset = self._task.call("dataset", node)
        if not node._round_was_read and psutil.virtual_memory().percent < _MEMORY_PERCENT:
            self._kept[index] = node, dataset
        return node, dataset

    def _default_loop(self, model: nn.Module, dataset: Any) -> None:
        task, training = self._task, self._task.terms.training
        optimizer = task.optimizer(model)
        batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
        for _ in range(training.epochs):
            for batch in task.batches(dataset, training.batch_size, shuffle=True, no_single=batch_norm):
                optimizer.zero_grad()
                task.loss(*task.forward(model, batch)).backward()
                optimizer.step()

    @staticmethod
    def _snapshot(model: nn.Module) -> Weights:
        return {name: state.master(tensor) for name, tensor in state.tensors(model).items()}
