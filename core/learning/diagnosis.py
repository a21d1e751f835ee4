"""Finds out why a node's training failed or changed nothing."""

import math
import time
import traceback
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from fedledger.errors import TaskFault
from fedledger.learning.batching import tensors_in
from fedledger.learning.task import Task


class Interrupted(BaseException):
    """Ends the user's training loop early. It is no `Exception`, so that the loop does not catch it."""


def raised_while_loading(fault: TaskFault) -> bool:
    """Whether the user's exception came out of one of torch's data loaders."""
    frames = traceback.walk_tb(fault.__cause__.__traceback__ if fault.__cause__ else None)
    return any(frame.f_globals.get("__name__", "").startswith("torch.utils.data") for frame, _ in frames)


def runs_a_batch(task: Task, dataset: Any, node: Any, model: nn.Module) -> bool:
    """Whether the task's own `train` calls any module at all. It is stopped at the first."""

    def interrupt(*_: object) -> None:
        raise Interrupted

    with register_module_forward_pre_hook(interrupt):
        try:
            task.call("train", model.train(), dataset, node)
        except Interrupted:
            return True
    return False


def harmful_batch(task: Task, dataset: Any, model: nn.Module, seconds: float = math.inf) -> range | None:
    """The examples of the first batch whose NaN or infinity reaches a gradient. A model may well mask such values."""
    size, deadline = task.terms.training.batch_size, time.monotonic() + seconds
    if isinstance(dataset, DataLoader):
        size = dataset.batch_size or 1
    # A train() of the user's own may take data that our loop cannot batch, and may end an endless stream itself.
    if task.has("train"):
        deadline = min(deadline, time.monotonic() + 60)
    with suppress(Exception) if task.has("train") else nullcontext():
        for number, batch in enumerate(dataset if isinstance(dataset, DataLoader) else task.batches(dataset, size)):
            finite = all(tensor.to_dense().isfinite().all() for tensor in tensors_in(batch))
            if not finite and not _gives_finite_gradients(task, model, batch):
                return range(number * size, (number + 1) * size)
            if time.monotonic() > deadline:
                break
    return None


def _gives_finite_gradients(task: Task, model: nn.Module, batch: Any) -> bool:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        loss = task.loss(*task.forward(model.eval(), batch))
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    except Exception:
        return False
    return all(gradient.to_dense().isfinite().all() for gradient in gradients)
