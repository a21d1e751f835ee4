"""Makes what a task's `model()` returns behave as a new, ordinary module."""

import copy
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from torch import nn


class Unsharer:
    """Copies a model that is, or has a part that is, one of the task's globals or was returned before."""

    def __init__(self, task: ModuleType) -> None:
        self._task = task
        self._returned: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()

    def own(self, model: nn.Module) -> nn.Module:
        """Returns the model itself if nothing else holds a part of it, and otherwise a copy."""
        shared = {id(value) for value in vars(self._task).values()} | set(self._returned)
        parts = {id(part): part for part in model.modules() if part is model or list(part.parameters(recurse=False))}
        self._returned.update(parts)
        return model if shared.isdisjoint(map(id, model.modules())) else copy.deepcopy(model)


def make_train_return_self(model: nn.Module) -> None:
    """Wraps an overridden `train` method that returns nothing, as those that freeze BatchNorm often do."""
    method = type(model).train
    if method is not nn.Module.train and not hasattr(method, "returns_self"):
        type(model).train = _returning_self(method)  # type: ignore[method-assign]


def _returning_self(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def train(model: nn.Module, *arguments: Any, **keywords: Any) -> nn.Module:
        method(model, *arguments, **keywords)
        return model

    vars(train)["returns_self"] = True
    return train
