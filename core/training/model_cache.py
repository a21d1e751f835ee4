"""A model that holds given weights, kept from one job to the next where that can change nothing."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from fedledger.protocol.abstention import out_of_memory
from fedledger.protocol.layout import Weights
from fedledger.training.state_dict import load
from fedledger.training.task import Task

Result = TypeVar("Result")

_SCALARS = (bool, int, float, str, type, type(None))
_CONTAINERS = {dict, OrderedDict, set, list}
_MEMBERS = ("_parameters", "_buffers", "_modules")


class ModelCache:
    """Runs jobs on a model, channels-last where it can, since convolutions are then about twice as fast.

    Some code fails in that order, as `view` on a convolution's output does, and nothing but running it shows so.
    The job then starts again in the plain order. Pass `reorder=False` for a job that cannot start again.
    """

    def __init__(self, task: Task, reorder: bool = True) -> None:
        self._task = task
        self._reorder = reorder
        self._kept: tuple[nn.Module, list[object] | None] | None = None

    def run(self, weights: Weights, work: Callable[[nn.Module], Result]) -> Result:
        """Does `work` on a model that holds these weights."""
        (model, traits), self._kept = self._kept or self._new(), None
        load(model, weights)
        modes = [(module, module.training) for module in model.modules()]
        try:
            result = work(model)
        except Exception as error:
            if not self._reorders(model) or out_of_memory(error.__cause__ or error):
                raise
        else:
            if traits is not None and traits == _traits(model):
                for module, training in modes:
                    vars(module)["training"] = training
                model.zero_grad()
                self._kept = model, traits
            return result
        # Outside the handler, so that the first model's memory is free and its error is not shown with the second's.
        del model, modes
        return ModelCache(self._task, reorder=False).run(weights, work)

    def _new(self) -> tuple[nn.Module, list[object] | None]:
        model = self._task.model().to(self._task.device)
        if self._reorders(model):
            for weight in _convolution_weights(model):
                weight.data = weight.data.to(memory_format=torch.channels_last)
        return model, _traits(model)

    def _reorders(self, model: nn.Module) -> bool:
        return self._reorder and bool(_convolution_weights(model)) and not self._task.reads_memory_order


def on_model(task: Task, weights: Weights, work: Callable[[nn.Module], Result]) -> Result:
    """Does `work` on a new model."""
    return ModelCache(task).run(weights, work)


def _convolution_weights(model: nn.Module) -> list[nn.Parameter]:
    """Those that are stored as they are used, and not computed by a parametrisation."""
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]
    return [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim == 4]


def _traits(model: nn.Module) -> list[object] | None:
    """All that a model holds beside its state dict's values, or None if any of that could change unseen."""
    traits: list[object] = []
    for module in model.modules():
        # A class that is made inside model() may keep state in that call's variables.
        if "<locals>" in type(module).__qualname__:
            return None
        for name, value in vars(module).items():
            if (type(value) in _CONTAINERS and not value) or name == "training":
                continue
            if name in _MEMBERS:
                traits.append([(key, id(member)) for key, member in value.items()])
            elif isinstance(value, _SCALARS) or (type(value) is tuple and all(type(size) is int for size in value)):
                traits.append((name, value))
            else:
                return None
    for tensor in (*model.parameters(), *model.buffers()):
        if vars(tensor) or tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            return None
        traits.append((tensor.requires_grad, tensor.dtype, tensor.device, tensor.shape, tensor.stride()))
    return traits
