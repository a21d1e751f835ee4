"""A model that holds given weights, kept from one job to the next where that can change nothing."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from fedledger.protocol.abstention import out_of_memory
from fedledger.protocol.layout import Weights
from fedledger.protocol.update import Diverged
from fedledger.training import devices, state_dict
from fedledger.training.model_traits import traits_of
from fedledger.training.resident_weights import ResidentWeights
from fedledger.training.task import Task

log = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Built:
    """A model, how to load weights into it, and its traits when it was new."""

    model: nn.Module
    load: Callable[[Weights], None]
    traits: list[object] | None


class ModelCache:
    """Runs jobs on a model, channels-last where it can, since convolutions are then about twice as fast.

    Some code fails in that order, as `view` on a convolution's output does, and nothing but running it shows so.
    The job then starts again in the plain order. Pass `reorder=False` for a job that cannot start again.

    On a GPU the weights stay there between jobs, so an array that has been given must not be changed in place.
    """

    def __init__(self, task: Task, reorder: bool = True) -> None:
        self._task = task
        self._reorder = reorder
        self._kept: _Built | None = None

    def run(self, weights: Weights, work: Callable[[nn.Module], Result]) -> Result:
        """Does `work` on a model that holds these weights."""
        built, self._kept = self._kept or self._build(), None
        built.load(weights)
        modes = [(module, module.training) for module in built.model.modules()]
        try:
            with devices.repeatable(self._task.device):
                result = work(built.model)
        except Exception as error:
            if not self._reorders(built.model) or not _may_be_memory_order(error):
                raise
            log.debug("the job failed channels-last (%s), so it starts again in the plain order", type(error).__name__)
        else:
            if built.traits is not None and built.traits == traits_of(built.model):
                for module, training in modes:
                    vars(module)["training"] = training
                built.model.zero_grad()
                self._kept = built
            return result
        # Outside the handler, so that the first model's memory is free and its error is not shown with the second's.
        del built, modes
        return ModelCache(self._task, reorder=False).run(weights, work)

    def _build(self) -> _Built:
        model = devices.place_model(self._task.model(), self._task.device)
        if self._reorders(model):
            for weight in _convolution_weights(model):
                weight.data = weight.data.to(memory_format=torch.channels_last)
        resident = devices.keeps_weights(self._task.device)
        load = ResidentWeights(model).load if resident else partial(state_dict.load, model)
        return _Built(model, load, traits_of(model))

    def _reorders(self, model: nn.Module) -> bool:
        return self._reorder and bool(_convolution_weights(model)) and not self._task.reads_memory_order


def on_model(task: Task, weights: Weights, work: Callable[[nn.Module], Result]) -> Result:
    """Does `work` on a new model."""
    return ModelCache(task).run(weights, work)


def _convolution_weights(model: nn.Module) -> list[nn.Parameter]:
    """Those that are stored as they are used, and not computed by a parametrisation."""
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]
    return [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim == 4]


def _may_be_memory_order(error: Exception) -> bool:
    """Whether the plain order could mend an error. It mends no divergence, lack of memory or fault of the device."""
    cause = error.__cause__ or error
    device_failed = isinstance(cause, torch.AcceleratorError) or str(cause).startswith("CUDA error")
    return not (isinstance(cause, Diverged) or out_of_memory(cause) or device_failed)
