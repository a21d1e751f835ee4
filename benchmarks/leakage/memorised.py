"""The digits with half of their labels random, so that the model can only learn those by heart.

The victim has 500 of them, and each other node 25.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedledger.lab.datasets.sources import load

train = load("digits", None)[0]
inputs, true = torch.tensor(train.pixels).flatten(1) / 255, torch.tensor(train.labels)
labels = torch.where(torch.rand(len(true)) < 0.5, torch.randint(10, true.shape), true)


def model():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def dataset(node):
    own = slice(500) if node.index == 0 else slice(500 + 25 * node.index, 525 + 25 * node.index)
    return TensorDataset(inputs[own], labels[own])
