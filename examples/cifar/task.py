"""CIFAR-10 with torchvision's ResNet-18, shared out evenly."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Subset
from torchvision import datasets, models, transforms

DATA = Path(__file__).with_name("data")
VALIDATION, TEST = 256, 2000

prepare = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.47, 0.25)])
training = datasets.ImageFolder(DATA / "train", transforms.Compose([transforms.RandomHorizontalFlip(), prepare]))
held = datasets.ImageFolder(DATA / "test", prepare)
training_order, held_order = (torch.randperm(len(it)).tolist() for it in (training, held))


def model() -> nn.Module:
    net: nn.Module = models.resnet18(num_classes=len(training.classes))
    return net


def dataset(node: Any) -> Subset[Any]:
    return Subset(training, training_order[node.index :: node.count][: node.params["examples"]])


def validation_dataset() -> Subset[Any]:
    return Subset(held, held_order[::2][:VALIDATION])


def test_dataset() -> Subset[Any]:
    return Subset(held, held_order[1::2][:TEST])
