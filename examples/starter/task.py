"""Handwritten digits, shared out among the nodes. Put your own model and data in their place.

Only `model` and `dataset` are required.
"""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

digits = load_digits()
order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
labels = torch.tensor(digits.target)[order]


def model() -> nn.Module:
    """A new model, which every node then trains."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def dataset(node: Any) -> TensorDataset:
    """This node's own examples. A real site would read them from `node.data`."""
    mine = slice(500 + node.index, None, node.count)
    return TensorDataset(images[mine], labels[mine])


def validation_dataset() -> TensorDataset:
    """A small clean set, with records like every site's. Without it no screen sees wrong labels or backdoors."""
    return TensorDataset(images[:200], labels[:200])


def test_dataset() -> TensorDataset:
    """A set for the reported metrics only."""
    return TensorDataset(images[200:500], labels[200:500])
