"""The small sites on a dense network. Each but the attacker's has three classes, and its own pattern on every image."""

import small_sites
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedledger.lab.leakage.simulator import ATTACKER

test_dataset = small_sites.test_dataset


def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10))


def dataset(node):
    inputs, labels = small_sites.dataset(node).tensors
    if node.index == ATTACKER:
        return TensorDataset(inputs, labels)
    own = (labels - node.index) % 10 < 3
    return TensorDataset(inputs[own].lerp(torch.rand(1, 14, 14).round(), 0.4), labels[own])
