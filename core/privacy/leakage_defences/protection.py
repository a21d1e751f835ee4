"""The base class of leakage defences, with a hook for each stage of local training."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from fedledger.config.methods import Section
from fedledger.protocol.layout import Array, Layout, Weights
from fedledger.training.task import Task


@dataclass(frozen=True)
class TrainingContext:
    """One round's local training. `start` holds the parameters as they were before it."""

    task: Task
    layout: Layout
    model: nn.Module
    dataset: Any
    start: dict[str, Tensor]


class Protection(Section):
    """A defence against gradient leakage. Its fields are its settings in the config.

    Each hook runs for every protection, in the order named.
    """

    # One that only reworks the update suits any `train`, and leaves local privacy's guarantee whole.
    reads_data: ClassVar[bool] = False
    changes_gradients: ClassVar[bool] = False

    def check(self, model: nn.Module) -> None:
        """Raises `BadInput` for a model that it cannot protect."""

    def data(self, task: Task, dataset: Any) -> Any:
        """Returns what the node trains on, in place of its data set."""
        return dataset

    def weights(self, layout: Layout, dataset: Any, weights: Weights) -> Weights:
        """Returns the weights that the node trains from. Its update is the change that it makes to these."""
        return weights

    def gradients(self, context: TrainingContext, batch: Any) -> None:
        """Changes the gradients in place, between a batch's backward pass and its step."""

    def update(self, context: TrainingContext, change: Array) -> None:
        """Changes the finished update in place."""


def keep_largest(values: Array, scores: Array, dropped: float) -> None:
    """Zeroes, in place, the share `dropped` of the values that score lowest. One value always stays."""
    count = min(int(dropped * len(values)), len(values) - 1)
    if count:
        values[np.argpartition(scores, count)[:count]] = 0
