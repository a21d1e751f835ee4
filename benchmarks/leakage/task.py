"""CIFAR-10 on the network that DLG was shown with (Zhu 2019). `params.examples` are shared out evenly."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedledger.lab.datasets.sources import load

train, test = load("cifar-10", Path(__file__).parents[1] / "data" / "cifar10")
order = np.random.RandomState(0).permutation(len(train.labels))


def model():
    layers = [(nn.Conv2d(inputs, 12, 5, stride, 2), nn.Sigmoid()) for inputs, stride in ((3, 2), (12, 2), (12, 1))]
    net = nn.Sequential(*(layer for pair in layers for layer in pair), nn.Flatten(), nn.Linear(768, 10))
    for parameter in net.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    return net


def examples(images, rows):
    return TensorDataset(torch.tensor(images.pixels[rows]) / 255, torch.tensor(images.labels[rows]))


def dataset(node):
    return examples(train, order[node.index : node.params["examples"] : node.count])


def test_dataset():
    return examples(test, slice(None))
