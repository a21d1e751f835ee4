"""The interface of a data sanitisation method."""

import logging
from collections.abc import Sized
from typing import Any, ClassVar

from torch import Tensor
from torch.utils.data import Subset

from fedledger.config.methods import Section
from fedledger.errors import BadInput
from fedledger.training.task import Task

log = logging.getLogger(__name__)


class Cleanser(Section):
    """A method that drops poisoned examples from a data set. Its fields are its settings in the config."""

    needs_validation: ClassVar[bool] = False

    def kept(self, task: Task, inputs: Tensor, labels: Tensor) -> Tensor:
        """Marks each example that stays with True."""
        raise NotImplementedError

    def cleansed(self, task: Task, dataset: Any) -> Subset[Any]:
        """Returns the data set without the examples that look poisoned."""
        kept = self.kept(task, *labelled(task, dataset))
        log.info("cleansing keeps %d of %d examples", kept.sum(), len(kept))
        return Subset(dataset, kept.nonzero()[:, 0].tolist())


def labelled(task: Task, dataset: Any) -> tuple[Tensor, Tensor]:
    """Reads a whole data set as float inputs and class labels. A missing value counts as zero."""
    examples = task.pairs(dataset) if isinstance(dataset, Sized) else None
    if examples is None or examples[1].is_floating_point() or examples[1].ndim != 1:
        raise BadInput("training.cleansing: it needs examples that are a float tensor and a class; remove it")
    return examples[0].float().nan_to_num(0, 0, 0), examples[1].long()
