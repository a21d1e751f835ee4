"""The validation losses from which an update's harm is measured."""

import copy
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fedledger.protocol.layout import Weights
from fedledger.training.validation import Validation

# Each batch's outputs and targets.
Results = list[tuple[Any, Any]]


class ValidationLoss:
    """The task's loss on the first few batches of the validation set, for a reference model and for models near it.

    A loss is infinite where the model fails.
    """

    def __init__(self, validation: Validation, reference: Weights, batches: int) -> None:
        self._validation = validation
        self._batches = validation.batches[:batches]
        self._absent = _absent_classes(validation, len(self._batches))
        self._means: list[list[Tensor]] = []
        # The loss of guessing is that of giving every example the reference's mean output.
        self.reference, self.guessing = self._losses(reference, self._guessed)

    def of(self, weights: Weights) -> tuple[float, float]:
        """A model's loss; and its loss once all of its outputs are shifted alike to have the reference's mean."""
        return self._losses(weights, self._recentred)

    def _guessed(self, batch: int, outputs: Any) -> Any:
        means = [part.mean(0, keepdim=True) for part in tree_leaves(outputs) if _per_example(part)]
        self._means[batch:] = [means]
        return _mapped(outputs, means, lambda part, mean: mean.expand_as(part).contiguous())

    def _recentred(self, batch: int, outputs: Any) -> Any:
        return _mapped(outputs, self._means[batch], lambda part, mean: part - part.mean(0, keepdim=True) + mean)

    def _losses(self, weights: Weights, alter: Callable[[int, Any], Any]) -> tuple[float, float]:
        """The loss of a model's outputs, and that of the altered outputs. The first stands in if the second fails."""
        validation = self._validation

        @torch.no_grad()
        def run() -> Results:
            model = validation.load_weights(weights)
            return [self._judged(*validation.forward(model, copy.deepcopy(batch))) for batch in self._batches]

        results = validation.unless_model_fails(run)
        if results is None:
            return math.inf, math.inf
        altered = self._mean_loss(
            lambda: [(alter(batch, outputs), targets) for batch, (outputs, targets) in enumerate(results)]
        )
        own = self._mean_loss(lambda: results)
        return own, altered if math.isfinite(altered) else own

    def _judged(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        return outputs if self._absent is None else _without(outputs, self._absent), targets

    def _mean_loss(self, results: Callable[[], Results]) -> float:
        @torch.no_grad()
        def measure() -> float:
            total = examples = 0.0
            for outputs, targets in results():
                size = len(targets) if isinstance(targets, Tensor) and targets.ndim else 1
                total += size * float(self._validation.loss(outputs, targets))
                examples += size
            return total / examples

        loss = self._validation.unless_model_fails(measure)
        return loss if loss is not None and math.isfinite(loss) else math.inf


def _per_example(part: object) -> bool:
    return isinstance(part, Tensor) and part.is_floating_point() and part.ndim > 0


def _mapped(outputs: Any, means: list[Tensor], alter: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """The outputs, with each float tensor among them altered by its mean. A model's outputs may be nested."""
    parts, structure = tree_flatten(outputs)
    places = [place for place, part in enumerate(parts) if _per_example(part)]
    for place, mean in zip(places, means, strict=True):
        parts[place] = alter(parts[place], mean)
    return tree_unflatten(parts, structure)


@lru_cache(maxsize=2)
@torch.no_grad()
def _absent_classes(validation: Validation, batches: int) -> Tensor | None:
    """Marks the classes that no validation example has, if they are few. A site that teaches one does no harm by it.

    Where most are absent, as the words of a vocabulary are, that says only that the set is small.
    """
    model, labels = validation.load_weights(validation.start), []
    for batch in validation.batches[:batches]:
        with validation.task.user_code("running the model on validation_dataset()"):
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
