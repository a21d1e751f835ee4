"""The task of the pinned runs. Its data and starting weights are the same on every processor."""

import random

import torch
from torch import nn
from torch.utils.data import TensorDataset

FEATURES = 24


def rows(seed, count):
    draws = random.Random(seed)
    inputs = torch.tensor([[int(draws.random() * 17) - 8 for _ in range(FEATURES)] for _ in range(count)]) / 4
    return TensorDataset(inputs, (inputs[:, :3].sum(1) > inputs[:, 3:6].sum(1)).long())


def model():
    network, draws = nn.Linear(FEATURES, 2), random.Random(0)
    weight = torch.tensor([[draws.random() - 0.5 for _ in range(FEATURES)] for _ in range(2)]) / 8
    network.load_state_dict({"weight": weight, "bias": torch.zeros(2)})
    return network


def dataset(node):
    return rows(node.index, 48 + 16 * node.index)


def validation_dataset():
    return rows(100, 96)


def test_dataset():
    return rows(101, 96)
