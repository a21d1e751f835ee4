"""Data sanitisation by De-Pois: a GAN's critic, trained to mimic clean data, scores each example."""

from functools import lru_cache
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from fedledger.errors import BadInput
from fedledger.training.data_sanitisation.cleanser import Cleanser, labelled
from fedledger.training.gan import Gan
from fedledger.training.randomness import seed_everything
from fedledger.training.task import Task


class DePois(Cleanser):
    """Drops examples that the critic of a GAN, trained on the validation set, scores low (after Chen 2021)."""

    needs_validation: ClassVar[bool] = True

    deviations: float = Field(default=1.96, gt=0, description="use a number of standard deviations, such as 1.96")
    steps: int = Field(default=300, ge=1, description="use a whole number of each GAN's training steps, such as 300")

    def kept(self, task: Task, inputs: Tensor, labels: Tensor) -> Tensor:
        """Marks the examples that score like trusted ones. A class that the trusted examples lack is not judged."""
        mimic, limit, known = _mimic(self, task)
        judged = torch.isin(labels, known)
        return ~judged | (mimic.score(inputs, labels * judged) >= limit)


@lru_cache(maxsize=1)
def _mimic(settings: DePois, task: Task) -> tuple[Gan, float, Tensor]:
    """Trains the critic, which is the same for every node, and returns it with its limit and the classes it knows.

    A quarter of the trusted examples is held out, to set the limit.
    """
    inputs, labels = labelled(task, task.shared_dataset("validation_dataset"))
    if len(labels) < 8:
        raise BadInput("training.cleansing: de-pois needs at least 8 examples in validation_dataset()")
    seed_everything(0)
    held, used = torch.randperm(len(labels)).tensor_split([len(labels) // 4])
    classes = int(labels.max()) + 1
    enlarger = Gan(inputs[used], labels[used], classes)
    enlarger.fit(settings.steps, supervised=True)
    drawn = enlarger.draw(labels[used]).detach()
    mimic = Gan(torch.cat([inputs[used], drawn]), labels[used].repeat(2), classes)
    mimic.fit(settings.steps, supervised=True)
    deviation, mean = torch.std_mean(mimic.score(inputs[held], labels[held]))
    return mimic, float(mean - settings.deviations * deviation), labels[used].unique()
