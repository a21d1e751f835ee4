"""The validation losses from which an update's harm is measured."""

import copy
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fedledger.layout import Weights
from fedledger.learning.validation import Validation


class ValidationLoss:
    """The task's loss on the first few batches of the validation set. It is infinite where the model fails."""

    def __init__(self, validation: Validation, batches: int) -> None:
        self._validation = validation
        self._batches = validation.batches[:batches]
        self._absent = _absent_classes(validation, len(self._batches))

    def of(self, weights: Weights) -> float:
        """The loss of a model."""
        return self._losses(weights, [_own_output])[0]

    def with_guessing(self, weights: Weights) -> tuple[float, float]:
        """The loss of a model, and the loss of guessing: of giving every example that model's mean output.

        A model that computes its own loss has no outputs to average. The starting model's loss then stands in.
        """
        own, guessing = self._losses(weights, [_own_output, _mean_output])
        return own, self.of(self._validation.start) if guessing == own else guessing

    def _losses(self, weights: Weights, answers: list[Callable[[Any], Any]]) -> list[float]:
        """One loss for each way to turn the model's outputs into answers."""
        validation = self._validation

        @torch.no_grad()
        def measure() -> list[float]:
            model = validation.holding(weights)
            totals, examples = [0.0] * len(answers), 0
            for batch in self._batches:
                outputs, targets = validation.forward(model, copy.deepcopy(batch))
                if self._absent is not None:
                    outputs = _without(outputs, self._absent)
                size = len(targets) if isinstance(targets, Tensor) and targets.ndim else 1
                for place, answer in enumerate(answers):
                    totals[place] += size * float(validation.loss(answer(outputs), targets))
                examples += size
            return [total / examples for total in totals]

        losses = validation.unless_model_fails(measure) or [math.inf] * len(answers)
        return [loss if math.isfinite(loss) else math.inf for loss in losses]


def _own_output(outputs: Any) -> Any:
    return outputs


def _mean_output(outputs: Any) -> Any:
    """Each example's outputs, replaced by the batch's mean."""

    def averaged(part: Any) -> Any:
        if isinstance(part, Tensor) and part.is_floating_point() and part.ndim:
            return part.mean(0, keepdim=True).expand_as(part).contiguous()
        return part

    return tree_map(averaged, outputs)


@lru_cache(maxsize=2)
@torch.no_grad()
def _absent_classes(validation: Validation, batches: int) -> Tensor | None:
    """Marks the classes that no validation example has, if they are few. A site that teaches one does no harm by it.

    Where most are absent, as the words of a vocabulary are, that says only that the set is small.
    """
    model, labels = validation.holding(validation.start), []
    for batch in validation.batches[:batches]:
        with validation.task.blamed("running the model on validation_dataset()"):
            outputs, targets = validation.forward(model, copy.deepcopy(batch))
        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
            return None
        if targets.is_floating_point() or outputs.ndim != 2 or outputs.shape[:1] != targets.shape:
            return None
        labels.append(targets.long())
    absent = ~torch.isin(torch.arange(outputs.shape[1], device=targets.device), torch.cat(labels))
    return absent if 0 < 2 * absent.sum() <= len(absent) else None


def _without(scores: Tensor, absent: Tensor) -> Tensor:
    """Class scores in which the absent classes are never preferred."""
    return torch.where(absent, scores[:, ~absent].amin(1, keepdim=True), scores)
