"""The federation's mean and variance of each input feature, kept in two buffers of the model."""

from typing import Any

import torch
from torch import Tensor, nn

from fedledger.errors import BadInput
from fedledger.protocol.layout import FEATURE_MEAN, FEATURE_VARIANCE
from fedledger.protocol.node_metadata import MAX_FEATURES, Moments
from fedledger.training.task import Task


def feature_buffers(model: nn.Module) -> tuple[Tensor, Tensor] | None:
    """Finds the model's `feature_mean` and `feature_variance` buffers, if it has them."""
    means, variances = (
        [buffer for name, buffer in model.named_buffers() if name.rpartition(".")[2] == wanted]
        for wanted in (FEATURE_MEAN, FEATURE_VARIANCE)
    )
    if not means and not variances:
        return None
    if not len(means) == len(variances) == 1 or means[0].shape != variances[0].shape or means[0].numel() > MAX_FEATURES:
        raise BadInput(
            f"task: give the model one {FEATURE_MEAN} and one {FEATURE_VARIANCE}, of one shape and at most "
            f"{MAX_FEATURES} values"
        )
    return means[0], variances[0]


def moments(task: Task, dataset: Any, shape: tuple[int, ...]) -> Moments:
    """Computes the count, mean and variance of each input feature of a data set.

    The inputs are each batch's first part, summed over the axes along which `shape` broadcasts. A value that is not
    finite counts as missing.
    """

    def of(inputs: Tensor) -> Moments:
        present = inputs.isfinite()
        counts = present.long().sum_to_size(shape)
        means = inputs.where(present, 0).sum_to_size(shape) / counts.clamp(min=1)
        variances = (inputs - means).where(present, 0).square().sum_to_size(shape) / counts.clamp(min=1)
        return Moments(
            counts=counts.flatten().tolist(), means=means.flatten().tolist(), variances=variances.flatten().tolist()
        )

    return Moments.pooled(of(batch[0].cpu().double()) for batch in task.batches(dataset, 1024))


def write(model: nn.Module, features: Moments) -> None:
    """Puts the features' means and variances into the model's two buffers."""
    for buffer, values in zip(feature_buffers(model) or (), (features.means, features.variances), strict=True):
        buffer.copy_(torch.tensor(values, dtype=torch.float64).to(buffer.dtype).view(buffer.shape))
