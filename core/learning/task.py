"""The user's `task.py`, with a default for each function that it leaves out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fedledger.code import code_hash, load_module, users_code
from fedledger.config import Config
from fedledger.errors import BadInput
from fedledger.learning.devices import chosen_device
from fedledger.learning.randomness import seed_everything, seed_for

Examples = tuple[torch.Tensor, torch.Tensor]

_REQUIRED = {"model": "def model():", "dataset": "def dataset(node):"}


class Task:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.terms = config.terms
        self.device = chosen_device()
        # A task may draw random numbers as it is imported, to split its data say. All parties must draw the same.
        seed_everything(seed_for(self.terms.seed, "import"))
        self.module = load_module(config.task)
        self._code = code_hash([config.task])
        for name, signature in _REQUIRED.items():
            if not self.has(name):
                raise BadInput(f"task: {config.task} has no function {name}; add `{signature}`")

    def require_unedited(self) -> None:
        """Refuses to go on if the files that an agreement would hash are no longer those that were loaded."""
        if code_hash([self.config.task]) != self._code:
            raise BadInput(f"task: {self.config.task}, or a file that it imports, was edited just now; start again")

    def has(self, name: str) -> bool:
        return callable(getattr(self.module, name, None))

    def call(self, name: str, *arguments: Any) -> Any:
        with self.blamed(f"{name}()"):
            return getattr(self.module, name)(*arguments)

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        with users_code(f"{what} in {self.config.task.name}"):
            yield

    def model(self) -> nn.Module:
        seed_everything(seed_for(self.terms.seed, "model"))
        model = self.call("model")
        if not isinstance(model, nn.Module):
            raise BadInput(f"task: model() returned {type(model).__name__}; return a torch.nn.Module")
        return model

    def shared_dataset(self, name: str) -> Any:
        """The validation or test set, or None if the task has none."""
        seed_everything(seed_for(self.terms.seed, name))
        return self.call(name) if self.has(name) else None

    def forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        if self.has("forward"):
            outputs, targets = self.module.forward(model, batch)
            return outputs, targets
        inputs, targets = batch
        if isinstance(inputs, torch.Tensor) and inputs.is_floating_point():
            dtype = next(model.parameters()).dtype
            inputs = inputs.to(dtype) if dtype.is_floating_point else inputs
        return model(inputs), targets

    def loss(self, outputs: Any, targets: Any, reduction: str = "mean") -> torch.Tensor:
        """`reduction` is that of the default loss."""
        if self.has("loss"):
            loss: torch.Tensor = self.module.loss(outputs, targets)
            return loss
        labels = targets if targets.is_floating_point() else targets.long()
        return nn.functional.cross_entropy(outputs.float(), labels, reduction=reduction)

    def batches(self, dataset: Any, size: int, shuffle: bool = False, no_single: bool = False) -> Iterator[Any]:
        """`no_single` joins a last batch of one example to the one before, since BatchNorm refuses it."""
        collate = getattr(self.module, "collate", None)
        if isinstance(dataset, IterableDataset):
            return (self.to_device(batch) for batch in DataLoader(dataset, size, collate_fn=collate))
        groups = list((torch.randperm(len(dataset)) if shuffle else torch.arange(len(dataset))).split(size))
        if no_single and len(groups) > 1 and len(groups[-1]) == 1:
            groups[-2:] = [torch.cat(groups[-2:])]
        return self.batches_of(dataset, groups)

    def batches_of(self, dataset: Any, groups: list[torch.Tensor]) -> Iterator[Any]:
        """One batch for each group of indices."""
        collate = getattr(self.module, "collate", None)
        if collate is None and (gather := _gatherer(dataset)):
            return (self.to_device(gather(group)) for group in groups if len(group))
        loader = DataLoader(
            dataset, batch_sampler=[group.tolist() for group in groups if len(group)], collate_fn=collate
        )
        return (self.to_device(batch) for batch in loader)

    def pairs(self, dataset: Any) -> Examples | None:
        """A whole data set as inputs and targets on the CPU, if each example is a float tensor and another."""
        batches = list(self.batches(dataset, 1024))
        if not batches or not all(
            len(it) == 2 and all(isinstance(part, torch.Tensor) for part in it) for it in batches
        ):
            return None
        inputs, targets = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
        return (inputs, targets) if inputs.is_floating_point() else None

    def to_device(self, batch: Any) -> Any:
        if self.device.type == "cpu":
            return batch
        if isinstance(batch, torch.Tensor):
            narrow = self.device.type == "mps" and batch.dtype == torch.float64
            return batch.to(self.device, torch.float32 if narrow else None)
        if hasattr(batch, "to"):
            return batch.to(self.device)
        if isinstance(batch, Mapping):
            return {key: self.to_device(value) for key, value in batch.items()}
        if isinstance(batch, list | tuple):
            return getattr(batch, "_make", type(batch))(map(self.to_device, batch))
        return batch


def _gatherer(dataset: Any) -> Callable[[torch.Tensor], list[torch.Tensor]] | None:
    """Takes a whole batch out of tensors at once, where torch's loader would stack it example by example."""
    if type(dataset) is TensorDataset:
        return lambda rows: [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]
    if type(dataset) is Subset and (inner := _gatherer(dataset.dataset)):
        indices = torch.tensor(np.asarray(dataset.indices), dtype=torch.long)
        return lambda rows: inner(indices[rows])
    return None
