"""Finds out why a node's training failed or changed nothing."""

import copy
import logging
import time
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from fedledger.errors import TaskFault
from fedledger.training.batching import tensors_in
from fedledger.training.task import Task

log = logging.getLogger(__name__)

# A trial reads the data twice, each time for this long at most.
TRIAL_SECONDS = 10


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


def harmful_batch(task: Task, dataset: Any, model: nn.Module, presume: bool, seconds: float) -> range | None:
    """Finds the first batch whose NaN or infinity spoils a step. A model may well mask such values.

    `presume` blames them also where the task's `forward` and `loss` cannot take the batch at all, as may be so beside
    a `train` of the user's own. The search ends at an example that cannot be read, and after `seconds`.
    """
    size, deadline = task.terms.training.batch_size, time.monotonic() + seconds
    if isinstance(dataset, DataLoader):
        size = dataset.batch_size or 1
    try:
        batches = dataset if isinstance(dataset, DataLoader) else task.batches(dataset, size, no_single=True)
        for number, batch in enumerate(batches):
            if not _finite(tensors_in(batch)) and _harms(task, model, batch, presume):
                return range(number * size, (number + 1) * size)
            if time.monotonic() > deadline:
                break
    except Exception as error:
        # The user's data set may raise anything, and training reports it.
        log.debug("the search for a NaN ends at an example that cannot be read: %r", error)
    return None


def read_through(task: Task, dataset: Any) -> None:
    """Reads every example, or as many as a short time allows, so that one that cannot be read raises."""
    deadline = time.monotonic() + TRIAL_SECONDS
    for _ in task.batches(dataset, task.terms.training.batch_size):
        if time.monotonic() > deadline:
            break


def _harms(task: Task, model: nn.Module, batch: Any, presume: bool) -> bool:
    """Whether a step is spoilt by the batch as it is, and not once those values are zeros."""
    mended = copy.deepcopy(batch)
    for tensor in tensors_in(mended):
        tensor.nan_to_num_(0, 0, 0)
    try:
        if not _finite(_gradients(task, model, mended)):
            return False
    except Exception as error:
        log.debug("forward() and loss() fail on a batch even without its NaN: %r", error)
        return presume
    try:
        return not _finite(_gradients(task, model, batch))
    except Exception as error:
        log.debug("forward() and loss() fail on a batch only with its NaN: %r", error)
        return True


def _gradients(task: Task, model: nn.Module, batch: Any) -> Iterable[Tensor]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(task.loss(*task.forward(model.eval(), batch)), parameters, materialize_grads=True)


def _finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.to_dense().isfinite().all() for tensor in tensors)
