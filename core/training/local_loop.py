"""The default local training loop of FedAvg, with the rate schedule and FedProx's proximal term (Li 2020)."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim.sgd import sgd
from torch.utils._pytree import tree_map_only

from fedledger.config.schema import Training
from fedledger.training.batching import for_each
from fedledger.training.task import Task

ParameterGroups = list[dict[str, Any]]
"""An optimiser's `param_groups`."""
StepHook = Callable[[ParameterGroups], None]
"""Called after each step, with the groups of the optimiser that took it."""


class Sgd:
    """Stochastic gradient descent with momentum, by torch's functional `sgd`, with the same bits as `torch.optim.SGD`.

    The first use of any `torch.optim` class imports torch's compiler. That costs every worker process about a second
    (1.1 s of CPU with torch 2.14), which is longer than all the training of a small run.
    """

    def __init__(self, parameters: list[torch.Tensor], rate: float, momentum: float) -> None:
        self.param_groups: ParameterGroups = [{"lr": rate, "params": parameters}]
        plain = {"weight_decay": 0, "dampening": 0, "nesterov": False, "maximize": False}
        # Left to choose its method, torch looks at every parameter again in every step.
        method = {"foreach": all(parameter.is_cuda for parameter in parameters), "fused": False}
        self._settings: dict[str, Any] = {"momentum": momentum} | plain | method
        self._parameters = parameters
        self._momentum_buffers: list[torch.Tensor | None] = [None] * len(parameters)

    def zero_grad(self) -> None:
        """Drops every parameter's gradient."""
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        """Moves each parameter that has a gradient."""
        grads = {place: value.grad for place, value in enumerate(self._parameters) if value.grad is not None}
        moved = [self._parameters[place] for place in grads]
        buffers = [self._momentum_buffers[place] for place in grads]
        sparse = any(grad.is_sparse for grad in grads.values())
        with torch.no_grad():
            sgd(moved, list(grads.values()), buffers, sparse, lr=self.param_groups[0]["lr"], **self._settings)
        for place, buffer in zip(grads, buffers, strict=True):
            self._momentum_buffers[place] = buffer

    def state_dict(self) -> dict[str, Any]:
        """Returns the momentum buffers, laid out as `torch.optim` does."""
        buffers = enumerate(self._momentum_buffers)
        return {"state": {place: {"momentum_buffer": buffer} for place, buffer in buffers if buffer is not None}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes over the momentum buffers of `state_dict`."""
        for place, kept in state["state"].items():
            self._momentum_buffers[place] = kept["momentum_buffer"].to(self._parameters[place], copy=True)


def rate_share(training: Training, round: int, rounds: int) -> float:
    """The share of the learning rate that the schedule gives a round."""
    if training.schedule == "step":
        return 0.5 ** ((round - 1) // 10)
    done = (min(round, rounds) - 1) / rounds
    return {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[training.schedule]


class LocalOptimizer:
    """The task's optimiser or SGD, at the round's learning rate. `training` stands in for the agreed settings."""

    def __init__(self, task: Task, model: nn.Module, round: int, training: Training | None = None) -> None:
        training = training or task.terms.training
        trained: list[torch.Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = (
            task.call("optimizer", trained)
            if task.has("optimizer")
            else Sgd(trained, training.learning_rate, training.momentum)
        )
        share = rate_share(training, round, task.terms.rounds)
        if share != 1:
            for group in self._optimizer.param_groups:
                group["lr"] *= share
        self._pull = training.proximal
        self._start = [(parameter, parameter.detach().clone()) for parameter in trained] if self._pull else []
        self.zero_grad = self._optimizer.zero_grad

    def step(self) -> None:
        """Adds the gradient of FedProx's proximal term, and takes a step."""
        for parameter, start in self._start:
            with torch.no_grad():
                pull = self._pull * (parameter - start)
                parameter.grad = pull if parameter.grad is None else pull + parameter.grad
        self._optimizer.step()

    @property
    def groups(self) -> ParameterGroups:
        """The optimiser's parameter groups."""
        return list(self._optimizer.param_groups)

    def state(self) -> dict[str, Any]:
        """Returns what the optimiser has learnt about each parameter, such as momentum, and none of its settings."""
        learnt = tree_map_only(torch.Tensor, torch.Tensor.to_dense, self._optimizer.state_dict()["state"])
        return {"kind": self._kind(), "state": learnt}

    def resume(self, kept: dict[str, Any]) -> None:
        """Goes on from an earlier turn's `state`, unless an amendment has changed the optimiser since."""
        if kept and kept["kind"] == self._kind():
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": kept["state"]})

    def _kind(self) -> tuple[str, list[list[tuple[int, ...]]]]:
        shapes = [[tuple(parameter.shape) for parameter in group["params"]] for group in self.groups]
        return type(self._optimizer).__name__, shapes


def default_loop(
    task: Task,
    model: nn.Module,
    dataset: Any,
    round: int,
    before_step: Callable[[Any], None] = lambda _: None,
    after_step: StepHook = lambda _: None,
    optimizer: LocalOptimizer | None = None,
) -> None:
    """Trains for the agreed epochs. `before_step` gets each batch once its gradients are there."""
    training, optimizer = task.terms.training, optimizer or LocalOptimizer(task, model, round)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        with torch.autocast(task.device.type, torch.bfloat16) if training.mixed_precision else nullcontext():
            loss = task.loss(*task.forward(model, batch))
        loss.backward()
        before_step(batch)
        optimizer.step()
        after_step(optimizer.groups)

    for _ in range(training.epochs):
        for_each(task.batches(dataset, training.batch_size, shuffle=True, no_single=True), step)
