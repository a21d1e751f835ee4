"""The task's optimiser, with the round's learning rate and FedProx's pull (Li 2020), and the default local loop."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim.sgd import sgd

from fedledger.config.schema import Training
from fedledger.training.batching import for_each
from fedledger.training.task import Task


class Sgd:
    """torch's own steps without its class, whose first use spends seconds on importing the compiler."""

    def __init__(self, parameters: list[torch.Tensor], rate: float, momentum: float) -> None:
        self.param_groups = [{"lr": rate}]
        plain = {"weight_decay": 0, "dampening": 0, "nesterov": False, "maximize": False}
        # Left to choose its method, torch looks at every parameter again in every step.
        method = {"foreach": all(it.is_cuda for it in parameters), "fused": False}
        self._settings: dict[str, Any] = {"momentum": momentum} | plain | method
        self._parameters = parameters
        self._speeds: list[torch.Tensor | None] = [None] * len(parameters)

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        grads = {place: slope for place, it in enumerate(self._parameters) if (slope := it.grad) is not None}
        moved, speeds = [self._parameters[it] for it in grads], [self._speeds[it] for it in grads]
        sparse, rate = any(it.is_sparse for it in grads.values()), self.param_groups[0]["lr"]
        with torch.no_grad():
            sgd(moved, list(grads.values()), speeds, sparse, lr=rate, **self._settings)
        for place, speed in zip(grads, speeds, strict=True):
            self._speeds[place] = speed


def rate_share(training: Training, round: int, rounds: int) -> float:
    """The share of the learning rate that the schedule gives a round."""
    done = (min(round, rounds) - 1) / rounds
    return {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[training.schedule]


class LocalOptimizer:
    """Takes one round's steps on a model. `training` stands in for the agreed settings."""

    def __init__(self, task: Task, model: nn.Module, round: int, training: Training | None = None) -> None:
        training = training or task.terms.training
        trained: list[torch.Tensor] = [it for it in model.parameters() if it.requires_grad]
        self._optimizer = (
            task.call("optimizer", trained)
            if task.has("optimizer")
            else Sgd(trained, training.learning_rate, training.momentum)
        )
        share = rate_share(training, round, task.terms.rounds)
        for group in self._optimizer.param_groups if share != 1 else ():
            group["lr"] *= share
        self._pull = training.proximal
        self._start = [(it, it.detach().clone()) for it in trained if self._pull]
        self.zero_grad = self._optimizer.zero_grad

    def step(self) -> None:
        for parameter, start in self._start:
            with torch.no_grad():
                pull = self._pull * (parameter - start)
                parameter.grad = pull if parameter.grad is None else pull + parameter.grad
        self._optimizer.step()


def default_loop(
    task: Task,
    model: nn.Module,
    dataset: Any,
    round: int,
    before_step: Callable[[Any], None] = lambda _: None,
    after_step: Callable[[], None] = lambda: None,
) -> None:
    """Trains for the agreed epochs. `before_step` gets each batch once its gradients are there."""
    training, optimizer = task.terms.training, LocalOptimizer(task, model, round)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        with torch.autocast(task.device.type, torch.bfloat16) if training.mixed_precision else nullcontext():
            loss = task.loss(*task.forward(model, batch))
        loss.backward()
        before_step(batch)
        optimizer.step()
        after_step()

    for _ in range(training.epochs):
        for_each(task.batches(dataset, training.batch_size, shuffle=True, no_single=True), step)
