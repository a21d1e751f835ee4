"""For each kind of task: its loss, the metric that is reported, and what flipping its labels means."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Objective:
    """`metric` is in points out of 100. Without one the loss is reported."""

    loss: Callable[[Tensor, Tensor], Tensor]
    flip: Callable[[Tensor], Tensor]
    metric: Callable[[Tensor, Tensor], float] | None = None


def _dice_loss(outputs: Tensor, masks: Tensor) -> Tensor:
    found = outputs.sigmoid()
    overlap = (2 * (found * masks).sum((1, 2, 3)) + 1) / ((found + masks).sum((1, 2, 3)) + 1)
    return 1 - overlap.mean()


def _dice(outputs: Tensor, masks: Tensor) -> float:
    found = (outputs > 0).float()
    return float(200 * (found * masks).sum() / (found + masks).sum())


def _cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(outputs.flatten(0, -2), labels.flatten())


def _accuracy(outputs: Tensor, labels: Tensor) -> float:
    return float(100 * (outputs.argmax(-1) == labels).float().mean())


def _auc(scores: Tensor, labels: Tensor) -> float:
    ranks = scores.flatten().argsort().argsort()[labels.flatten() > 0].double()
    negatives = labels.numel() - len(ranks)
    return float(100 * (ranks - torch.arange(len(ranks))).mean() / negatives)


def classes(count: int) -> Objective:
    return Objective(_cross_entropy, lambda labels: count - 1 - labels, _accuracy)


def next_word(count: int) -> Objective:
    return Objective(_cross_entropy, lambda words: count - 1 - words)


SEGMENTATION = Objective(_dice_loss, lambda masks: 1 - masks, _dice)
REGRESSION = Objective(functional.mse_loss, lambda outcomes: -outcomes)
RANKING = Objective(_cross_entropy, lambda labels: 1 - labels, lambda it, labels: _auc(it[:, 1] - it[:, 0], labels))
MULTI_LABEL = Objective(functional.binary_cross_entropy_with_logits, lambda labels: 1 - labels, _auc)
