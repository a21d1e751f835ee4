"""The loss of a task that has no `loss()`. It is chosen only where outputs and targets leave no doubt."""

from enum import StrEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedledger.errors import BadInput

# Steps of autograd's graph that change only a tensor's shape or type.
_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Select", "Reshape", "ToCopy")


class Kind(StrEnum):
    """What the targets are. Each value names the loss in `torch.nn.functional` that fits them."""

    CLASSES = "cross_entropy"
    BINARY = "binary_cross_entropy_with_logits"
    NUMBERS = "mse_loss"


class DefaultLoss:
    """Cross-entropy, binary cross-entropy or squared error, whichever fits the outputs and targets.

    Where shapes and types do not settle the kind, the first batch's values do, and each later batch must agree.
    With `blind` no value is looked at, as local privacy needs: one record could otherwise change every other's loss.
    `assumed` is then the kind of float targets that are shaped like the outputs.
    """

    def __init__(self, blind: bool = False, assumed: Kind | None = None) -> None:
        self._blind = blind
        self._assumed = assumed
        self.kind: Kind | None = None

    def __call__(self, outputs: Any, targets: Any, reduction: str = "mean") -> Tensor:
        """Computes the loss, or raises `BadInput` if no kind clearly fits."""
        _require_tensors(outputs, targets)
        outputs = outputs.float()
        labelled = _class_scores_and_labels(outputs, targets)
        if labelled:
            scores, labels = labelled
            if labels.is_floating_point() and (self._blind or not labels.equal(labels.round())):
                raise _unclear(outputs, targets, "there is a score for each class, but the targets are floats")
            self.kind = Kind.CLASSES
            return functional.cross_entropy(scores, labels.long(), reduction=reduction)
        if outputs.squeeze().shape != targets.squeeze().shape:
            raise _unclear(outputs, targets, "their shapes do not match")
        if not self._blind and not targets.isfinite().all():
            # No loss is then finite, and such targets must not settle the kind.
            return torch.sum(outputs * targets.reshape_as(outputs))
        self.kind = self._elementwise_kind(outputs, targets)
        loss: Tensor = getattr(functional, self.kind)(outputs, targets.reshape_as(outputs).float(), reduction=reduction)
        return loss

    def _elementwise_kind(self, outputs: Tensor, targets: Tensor) -> Kind:
        may_be_classes = targets.is_floating_point() and targets.ndim > 1 and targets.shape[1] > 1
        if self._blind:
            if self._assumed and may_be_classes:
                return self._assumed
            raise _unclear(outputs, targets, "local privacy may not choose a loss by the targets' values")
        if self.kind is Kind.NUMBERS:
            return self.kind
        kinds = []
        if may_be_classes and (targets >= 0).all() and ((targets.float().sum(1) - 1).abs() < 0.02).all():
            kinds.append(Kind.CLASSES)
        if ((targets == 0) | (targets == 1)).all():
            kinds.append(Kind.BINARY)
        if targets.is_floating_point() and ((targets < 0) | (targets > 1)).any():
            kinds.append(Kind.NUMBERS)
        if not kinds or (self.kind and self.kind not in kinds):
            raise _unclear(outputs, targets, "the targets could be classes, probabilities or numbers to predict")
        kind = self.kind or kinds[0]
        if kind is Kind.BINARY and _ends_in_sigmoid(outputs):
            raise _unclear(outputs, targets, "the model ends in a sigmoid, which binary_cross_entropy would suit")
        return kind


def _class_scores_and_labels(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """Both as cross-entropy takes them, if there is one target for each row of several scores."""
    if outputs.ndim == 1 and targets.ndim == 0 and len(outputs) > 1:
        return outputs, targets
    for axis in (1, outputs.ndim - 1) if outputs.ndim > 1 else ():
        before, after = outputs.shape[:axis], outputs.shape[axis + 1 :]
        in_a_column = not targets.is_floating_point() and targets.shape == (*before, 1, *after)
        if outputs.shape[axis] > 1 and (in_a_column or targets.shape == (*before, *after)):
            return outputs.movedim(axis, 1), targets.reshape(*before, *after)
    return None


def _ends_in_sigmoid(outputs: Tensor) -> bool:
    step = outputs.grad_fn
    while step is not None and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("Sigmoid")


def _require_tensors(outputs: Any, targets: Any) -> None:
    if not isinstance(outputs, Tensor):
        raise BadInput(
            f"task: the model gives a {type(outputs).__name__}, and the default loss needs a tensor; add "
            "`def forward(model, batch):`, which returns (outputs, targets), or `def loss(outputs, targets):`"
        )
    if isinstance(targets, list | tuple) and targets and isinstance(targets[0], str):
        raise BadInput(
            "task: the labels are strings; have dataset() give each label's place in one fixed list of classes, "
            "which must be the same at every site"
        )
    if not isinstance(targets, Tensor):
        raise BadInput(f"task: a batch's targets are a {type(targets).__name__}; add `def loss(outputs, targets):`")


def _unclear(outputs: Tensor, targets: Tensor, reason: str) -> BadInput:
    return BadInput(
        f"task: no default loss fits outputs of shape {list(outputs.shape)} and {targets.dtype} targets of shape "
        f"{list(targets.shape)}: {reason}; add `def loss(outputs, targets):` that returns, for example, "
        f"one of torch.nn.functional's {', '.join(Kind)}"
    )
