"""The task's optimiser, with the round's learning rate and FedProx's pull (Li 2020)."""

import math

import torch
from torch import nn

from fedledger.learning.task import Task


class Stepper:
    def __init__(self, task: Task, model: nn.Module, round: int) -> None:
        training, self._optimizer = task.terms.training, task.optimizer(model)
        done = (min(round, task.terms.rounds) - 1) / task.terms.rounds
        share = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[training.schedule]
        for group in self._optimizer.param_groups if share != 1 else ():
            group["lr"] *= share
        self._pull = training.proximal
        self._start = [(it, it.detach().clone()) for it in model.parameters() if it.requires_grad and self._pull]
        self.zero_grad = self._optimizer.zero_grad

    def step(self) -> None:
        for parameter, start in self._start:
            with torch.no_grad():
                pull = self._pull * (parameter - start)
                parameter.grad = pull if parameter.grad is None else pull + parameter.grad
        self._optimizer.step()
