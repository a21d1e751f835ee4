"""A built-in data set as a task."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedledger.config.methods import Method
from fedledger.errors import BadInput
from fedledger.lab.datasets.sources import Images, Name, load
from fedledger.lab.datasets.splits import SPLITS
from fedledger.protocol.document import Document
from fedledger.protocol.layout import Array


class Workload(Document):
    """A built-in data set, its split and its network. Its methods are the functions of a `task.py`."""

    data: Name
    folder: Path | None
    examples: int | None
    validation: int
    test: int | None = None
    split: Method
    nodes: int
    seed: int

    def task_file(self) -> str:
        """Returns the text of a `task.py` for this workload."""
        return (
            "from fedledger.lab.datasets.workload import Workload\n\n"
            f"workload = Workload.decode({self.encode()!r})\n"
            "model, dataset, test_dataset = workload.model, workload.dataset, workload.test_dataset\n"
        ) + ("validation_dataset = workload.validation_dataset\n" if self.validation else "")

    def model(self) -> nn.Module:
        """Two convolutions and two linear layers: 80,202 parameters on Fashion-MNIST. The digits get no convolution."""
        train, _ = load(self.data, self.folder)
        (_, channels, side, _), classes = train.pixels.shape, int(train.labels.max()) + 1
        if side < 16:
            return nn.Sequential(nn.Flatten(), nn.Linear(channels * side**2, 128), nn.ReLU(), nn.Linear(128, classes))
        return nn.Sequential(
            *(nn.Conv2d(channels, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * ((side - 12) // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, classes)),
        )

    def dataset(self, node: Any) -> TensorDataset:
        """Returns a node's share."""
        return _tensors(load(self.data, self.folder)[0], self.places[node.index])

    def validation_dataset(self) -> TensorDataset:
        """Returns the training examples that no node gets."""
        return _tensors(load(self.data, self.folder)[0], self.places[-1])

    def test_dataset(self) -> TensorDataset:
        """Returns the test set, or a fixed sample of it."""
        return _tensors(load(self.data, self.folder)[1], self._tested)

    @property
    def _tested(self) -> Array | slice:
        count = len(load(self.data, self.folder)[1].labels)
        return np.random.RandomState(0).permutation(count)[: self.test] if self.test else slice(None)

    @cached_property
    def places(self) -> list[Array]:
        """Each node's examples, and last the validation set's."""
        labels, random = load(self.data, self.folder)[0].labels, np.random.RandomState(self.seed % 2**32)
        order, most = random.permutation(len(labels)), len(labels) - self.validation
        if not self.nodes <= (self.examples or most) <= most:
            raise BadInput(f"examples: {self.data} has {most} beside the validation set; use from nodes up to that")
        shared = order[self.validation :][: self.examples]
        shares = self.split.build(SPLITS, "splits").shares(labels[shared], self.nodes, random)
        return [*(shared[share] for share in shares), order[: self.validation]]


def _tensors(images: Images, places: Array | slice) -> TensorDataset:
    return TensorDataset(torch.tensor(images.pixels[places]) / 255, torch.tensor(images.labels[places]))
