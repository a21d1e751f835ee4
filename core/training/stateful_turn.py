"""Runs a turn's training loops with the site's state: `node.state`, FedBN, SCAFFOLD, Ditto and the kept optimiser."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fedledger.config.schema import Training
from fedledger.errors import BadInput
from fedledger.protocol.layout import Layout, Weights
from fedledger.protocol.update import Diverged
from fedledger.training import state_dict
from fedledger.training.carried_state import CarriedState, LoopState
from fedledger.training.ditto import DittoPull
from fedledger.training.local_layers import local_names
from fedledger.training.local_loop import LocalOptimizer, ParameterGroups, StepHook, default_loop, rate_share
from fedledger.training.scaffold import Scaffold
from fedledger.training.site_state import TurnStart
from fedledger.training.task import Task

if TYPE_CHECKING:
    from fedledger.training.trainer import Node

log = logging.getLogger(__name__)


class ReadOnlyState(Mapping[Any, Any]):
    """`node.state` outside `train`, where a write would be lost."""

    def __init__(self, state: dict[Any, Any]) -> None:
        self._state = state

    def __getitem__(self, key: Any) -> Any:
        return self._state[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("only train() may change node.state, since the other functions may be called more than once")


class StatefulTurn:
    """One turn's view of the site's state. `after` is what the turn leaves.

    Training may be attempted more than once in a turn, and every attempt starts from the state before it.
    """

    def __init__(self, task: Task, layout: Layout, start: TurnStart) -> None:
        self._task = task
        self._training = task.terms.training
        self._shared = {tensor.name for tensor in layout.tensors if tensor.role == "parameter"}
        self._outcome = start.outcome
        self._before = CarriedState.decode(start.state)
        self.after = self._before

    @property
    def local_layers(self) -> Weights:
        """The site's own layers before the turn. Before its first, it has the agreed starting values."""
        return self._before.local_layers

    def readable_state(self) -> Mapping[Any, Any]:
        """Returns `node.state` as `dataset` and `holdout` see it. They may be called any number of times."""
        return ReadOnlyState(copy.deepcopy(self._before.loop.own))

    def train_shared(
        self, model: nn.Module, dataset: Any, node: "Node", before_step: Callable[[Any], None], after_step: StepHook
    ) -> None:
        """Trains the model whose change is sent, with SCAFFOLD's corrections if they are agreed."""
        scaffold = None
        if self._training.scaffold:
            share = rate_share(self._training, node.round, self._task.terms.rounds)
            scaffold = Scaffold(model, self._shared, self._before.scaffold, self._outcome, share)
        watch = _StepWatch(model) if self._training.scaffold or self._training.ditto is not None else None

        def stepped(groups: ParameterGroups) -> None:
            if watch:
                watch.note(groups)
            if scaffold:
                scaffold.correct(groups)
            after_step(groups)

        loop = self._loop(model, dataset, node, self._training, self._before.loop, before_step, stepped)
        if watch:
            watch.require_steps("scaffold" if scaffold else "ditto")
        tensors = state_dict.tensors(model) if self._training.local_layers else {}
        local = {name: state_dict.master(tensors[name]) for name in local_names(self._training.local_layers, model)}
        if _diverged(model, local):
            raise Diverged("a local layer is not finite")
        self.after = CarriedState(loop, local, scaffold.state() if scaffold else {})

    def train_personal(self, shared: Weights, dataset: Any, node: "Node", model: nn.Module) -> None:
        """Trains Ditto's personal model, which `model` holds. Nothing of it reaches the update."""
        assert self._training.ditto is not None
        pull = DittoPull(model, shared, self._training.ditto).pull
        training = self._training.model_copy(update={"proximal": 0.0})
        loop = self._loop(model.train(), dataset, node, training, self._before.personal_loop, lambda _: None, pull)
        tensors = state_dict.tensors(model)
        personal = {name: state_dict.master(tensors[name]) for name in (*shared, *self.after.local_layers)}
        if _diverged(model, personal):
            log.warning("round %d: node %d's personal model diverged, and stays as it was", node.round, node.index)
            personal, loop = self._before.personal, self._before.personal_loop
        self.after = replace(self.after, personal=personal, personal_loop=loop)

    def personal_model(self, shared: Weights) -> Weights:
        """Returns the site's own model before the turn."""
        return self._before.personal_model(shared)

    def _loop(
        self,
        model: nn.Module,
        dataset: Any,
        node: "Node",
        training: Training,
        before: LoopState,
        before_step: Callable[[Any], None],
        after_step: StepHook,
    ) -> LoopState:
        """Runs the task's `train` or the default loop, and returns what that keeps."""
        kept = copy.deepcopy(before)
        if self._task.has("train"):
            with (
                node.writing_to(kept.own),
                register_optimizer_step_post_hook(lambda optimizer, *_: after_step(optimizer.param_groups)),
            ):
                self._task.call("train", model, dataset, node)
            return LoopState(kept.own)
        optimizer = LocalOptimizer(self._task, model, node.round, training)
        if training.keep_optimizer:
            optimizer.resume(kept.optimizer)
        default_loop(self._task, model, dataset, node.round, before_step, after_step, optimizer)
        return LoopState(kept.own, optimizer.state() if training.keep_optimizer else {})


class _StepWatch:
    """Notices a `train` that changes the model by other means than an optimiser's steps, which no method can follow."""

    def __init__(self, model: nn.Module) -> None:
        self._versions = {id(parameter): (parameter, parameter._version) for parameter in model.parameters()}
        self._stepped = False

    def note(self, groups: ParameterGroups) -> None:
        if not self._stepped:
            self._stepped = any(id(parameter) in self._versions for group in groups for parameter in group["params"])

    def require_steps(self, key: str) -> None:
        if not self._stepped and any(parameter._version != version for parameter, version in self._versions.values()):
            raise BadInput(
                f"training.{key}: it acts after each step of a torch.optim optimiser, and train() takes none on the "
                "model that it is given; use such an optimiser on that model, or remove the key"
            )


def _diverged(model: nn.Module, weights: Weights) -> bool:
    """Whether one of these weights is not finite. Other buffers than BatchNorm's may hold infinities as masks."""
    if not weights:
        return False
    parameters = dict(model.named_parameters(remove_duplicate=False))
    learnt = [name for name in weights if name in parameters or name.endswith(("running_mean", "running_var"))]
    return not all(np.isfinite(weights[name]).all() for name in learnt)
