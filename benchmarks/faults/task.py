"""A small task with a validation set, so that every screen has work."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

teacher = torch.randn(16, 4)


def examples(count):
    inputs = torch.randn(count, 16)
    return TensorDataset(inputs, (inputs @ teacher).argmax(1))


def model():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def dataset(node):
    return examples(128)


def validation_dataset():
    return examples(128)
