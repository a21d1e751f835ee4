"""Metrics on the task's test set. They are reported and can stop a diverged run, but never judge a node."""

import logging
import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch
from torch import nn

from fedledger.protocol.layout import Array, Weights
from fedledger.training.batching import for_each, is_stream
from fedledger.training.losses import Kind
from fedledger.training.model_cache import ModelCache
from fedledger.training.randomness import seed_everything
from fedledger.training.task import Task
from fedledger.training.threads import threads_for

log = logging.getLogger(__name__)

# A larger batch's activations fall out of the processor's cache.
_BATCH = 64


class Evaluator:
    """Measures models on the task's test set, or on `dataset` if one is given.

    A shared model that lacks the sites' local layers has no test metrics, since it is no model that anyone would use.
    """

    def __init__(self, task: Task, frozen: Weights, dataset: Any = None) -> None:
        self._task = task
        self._frozen = frozen
        self._given = dataset is not None
        self._dataset = dataset
        if not self._given and task.shares_whole_model:
            self._dataset = task.shared_dataset("test_dataset")
        self._model_cache = ModelCache(task, reorder=not task.has("evaluate") and not is_stream(self._dataset))

    def metrics(self, weights: Weights) -> dict[str, float | None]:
        """Returns a model's metrics by name. A value that is not finite becomes None, which JSON can hold."""
        if self._dataset is None:
            return {}
        with self._task.user_code("evaluation"), threads_for(weights | self._frozen):
            metrics = self._model_cache.run(
                weights | self._frozen, self._custom if self._task.has("evaluate") else self._default
            )
            return {str(name): float(value) if math.isfinite(value) else None for name, value in metrics.items()}

    def _examples(self) -> Any:
        """The data set. A stream is made again, since it may have been used up."""
        again = is_stream(self._dataset) and not self._given
        return self._task.shared_dataset("test_dataset") if again else self._dataset

    def _custom(self, model: nn.Module) -> dict[str, float]:
        return dict(self._task.call("evaluate", model.eval(), self._examples()))

    def _default(self, model: nn.Module) -> dict[str, float]:
        def in_batches_of(size: int) -> dict[str, float]:
            batches = self._task.batches(self._examples(), size, no_single=True)
            return measure(self._task, model.eval(), batches, self._task.forward)

        # A model may take batches of one size only, or have no room for larger ones than it trains on.
        if self._task.terms.training.batch_size < _BATCH:
            try:
                return in_batches_of(_BATCH)
            except (RuntimeError, ValueError, AssertionError, MemoryError) as error:
                log.debug("evaluating in batches of the training size, since batches of %d fail: %r", _BATCH, error)
        return in_batches_of(self._task.terms.training.batch_size)


@torch.no_grad()
def measure(task: Task, model: nn.Module, batches: Iterable[Any], forward: Callable[..., Any]) -> dict[str, float]:
    """Computes a model's mean loss over some batches and, for classes, its accuracy."""
    loss = examples = right = labelled = 0.0

    def add(batch: Any) -> None:
        nonlocal loss, examples, right, labelled
        outputs, targets = forward(model, batch)
        size = len(targets) if isinstance(targets, torch.Tensor) and targets.ndim else 1
        loss += float(task.loss(outputs, targets)) * size
        examples += size
        binary = task.default_loss.kind is Kind.BINARY
        predicted = (outputs > 0).reshape_as(targets) if binary else _predictions(outputs, targets)
        if predicted is not None:
            right += int((predicted == targets).sum())
            labelled += int((targets >= 0).sum())

    for_each(batches, add)
    metrics = {"loss": loss / examples} if examples else {}
    return metrics | ({"accuracy": right / labelled} if labelled else {})


@torch.no_grad()
def error_rates(task: Task, dataset: Any, model: nn.Module) -> Array | None:
    """Computes the share of a sample that the model gets wrong, by true and then by predicted class.

    Returns None if the task has no classes.
    """
    seed_everything(0)
    true, predictions, classes = [], [], 0
    for batch in islice(task.batches(dataset, _BATCH, shuffle=True), 8):
        outputs, targets = task.forward(model.eval(), batch)
        predicted = _predictions(outputs, targets)
        if predicted is None:
            return None
        classes = outputs.numel() // targets.numel()
        true.append(targets[targets >= 0].cpu())
        predictions.append(predicted[targets >= 0].cpu())
    both = torch.stack([torch.cat(true), torch.cat(predictions)])
    counts = [side.bincount(minlength=classes) for side in both[:, both[0] != both[1]]]
    return (torch.cat(counts) / max(1, both.shape[1])).numpy()


def _predictions(outputs: Any, targets: Any) -> torch.Tensor | None:
    """The predicted classes, if these are class scores and labels."""
    if not (isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)) or targets.is_floating_point():
        return None
    for axis in (outputs.ndim - 1, 1):
        if outputs.shape[:axis] + outputs.shape[axis + 1 :] == targets.shape and outputs.ndim > targets.ndim:
            return outputs.argmax(axis) if outputs.shape[axis] > 1 else None
    in_a_column = outputs.ndim > 1 and outputs.shape[1] > 1 and outputs[:, :1].shape == targets.shape
    return outputs.argmax(1, keepdim=True) if in_a_column else None
