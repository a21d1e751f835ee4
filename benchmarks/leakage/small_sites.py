"""Fashion-MNIST at half size, with 300 images a site and a small convolutional network."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedledger.lab.datasets.sources import load

train, test = load("fashion-mnist", Path("/usr/share/datasets/fashion-mnist"))


def model():
    convolution = nn.Conv2d(1, 8, 3), nn.MaxPool2d(2), nn.ReLU()
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 10))


def examples(images, rows):
    return nn.functional.avg_pool2d(torch.tensor(images.pixels[rows]) / 255, 2), torch.tensor(images.labels[rows])


def dataset(node):
    return TensorDataset(*examples(train, slice(300 * node.index, 300 * (node.index + 1))))


def test_dataset():
    return TensorDataset(*examples(test, slice(2000)))
