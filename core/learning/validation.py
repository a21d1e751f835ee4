"""The validation set that the aggregator and auditors hold, and models to try on it."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from fedledger.document import NO_HASH, to_hex
from fedledger.errors import BadInput
from fedledger.layout import Array, Weights
from fedledger.learning import state
from fedledger.learning.task import Task, seed_everything
from fedledger.learning.threads import threads_for

# Screens use this many examples at most, so that a large set costs them no more than a small one.
_EXAMPLES = 512
_BATCH = 128


def validation_hash(task: Task) -> str:
    if (dataset := task.shared_dataset("validation_dataset")) is None:
        return NO_HASH
    digest = hashlib.sha256()
    with task.blamed("reading validation_dataset()"):
        for batch in task.batches(dataset, _BATCH):
            for part in _parts(batch):
                digest.update(part)
    return to_hex(digest.digest())


class Validation:
    def __init__(self, task: Task, weights: Weights) -> None:
        """`weights` is any whole model of this task; it supplies the frozen tensors."""
        self.task = task
        self._weights = weights
        dataset = task.shared_dataset("validation_dataset")
        seed_everything(0)
        with task.blamed("reading validation_dataset()"):
            self.batches = [
                batch for _, batch in zip(range(_EXAMPLES // _BATCH), task.batches(dataset, _BATCH, True), strict=False)
            ]
        if not self.batches:
            raise BadInput("task: validation_dataset() is empty; give it examples, or remove the function")

    def threads(self) -> AbstractContextManager[None]:
        return threads_for(self._weights)

    @cached_property
    def models(self) -> tuple[nn.Module, nn.Module]:
        """Two models to load weights into."""

        def ready(model: nn.Module) -> nn.Module:
            self.task.forward(model.eval().requires_grad_(False), self.batches[0])
            return model

        with self.task.blamed("running the model on validation_dataset()"):
            return state.on_model(self.task, self._weights, ready), state.on_model(self.task, self._weights, ready)

    def outputs(self, weights: Weights, batches: int = 1) -> tuple[Array, Array] | None:
        """Outputs and targets as two matrices of one shape, labels one-hot. None for any other kind of task."""
        model = self.models[0]
        state.load(model, weights)
        with torch.no_grad():
            pairs = [self.task.forward(model, batch) for batch in self.batches[:batches]]
        if not all(isinstance(part, torch.Tensor) and part.ndim for part in pairs[0]):
            return None
        outputs, targets = (torch.cat([part.reshape(-1).cpu() for part in parts]) for parts in zip(*pairs, strict=True))
        shape, target_shape = pairs[0][0].shape, pairs[0][1].shape
        width = shape[-1] if len(shape) > 1 else 1
        outputs = outputs.reshape(-1, width)
        if shape[:-1] == target_shape and width > 1 and not targets.is_floating_point():
            labelled = targets >= 0
            outputs, targets = outputs[labelled], nn.functional.one_hot(targets[labelled].long(), width)
        if outputs.numel() != targets.numel():
            return None
        return outputs.double().numpy(), targets.reshape(outputs.shape).double().numpy()


def _parts(batch: Any) -> Iterator[bytes]:
    if isinstance(batch, torch.Tensor | np.ndarray):
        array = state.master(batch) if isinstance(batch, torch.Tensor) else batch
        yield f"{array.dtype}{array.shape}".encode() + array.tobytes()
    elif isinstance(batch, Mapping):
        yield from _parts([(str(key), batch[key]) for key in sorted(batch, key=str)])
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _parts(item)
    elif hasattr(batch, "__dict__"):
        yield from _parts(vars(batch))
    else:
        yield repr(batch).encode()
