"""Softmax regression. Nodes 0 to 9 hold one class each, and the rest hold class 1 again."""

from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from fedledger.lab.datasets.sources import load

train, test = load("fashion-mnist", Path("/usr/share/datasets/fashion-mnist"))


def model():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))


def dataset(node):
    """One batch a round, as in the paper."""
    own = (train.labels == (node.index if node.index < 10 else 1)).nonzero()[0]
    rows = own[torch.randint(len(own), (50,), generator=torch.Generator().manual_seed(node.seed))]
    return TensorDataset(torch.tensor(train.pixels[rows]) / 255, torch.tensor(train.labels[rows]))


def test_dataset():
    return TensorDataset(torch.tensor(test.pixels[:2000]) / 255, torch.tensor(test.labels[:2000]))
