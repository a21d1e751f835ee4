"""CIFAR-10 with torchvision's ResNet-18, shared out evenly."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Subset

try:
    from torchvision import datasets, models, transforms
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("this example needs torchvision; run pip install '.[vision]' in the checkout") from error

DATA = Path(__file__).with_name("data")
VALIDATION, TEST = 256, 2000

prepare = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.47, 0.25)])
training = datasets.ImageFolder(DATA / "train", transforms.Compose([transforms.RandomHorizontalFlip(), prepare]))
held = datasets.ImageFolder(DATA / "test", prepare)
training_order = torch.randperm(len(training)).tolist()
held_order = torch.randperm(len(held)).tolist()


def model() -> nn.Module:
    """ResNet-18, with one output for each folder of images."""
    net: nn.Module = models.resnet18(num_classes=len(training.classes))
    return net


def dataset(node: Any) -> Subset[Any]:
    """This node's share of the training images."""
    return Subset(training, training_order[node.index :: node.count][: node.params["examples"]])


def validation_dataset() -> Subset[Any]:
    """Held-out images for the screens."""
    return Subset(held, held_order[::2][:VALIDATION])


def test_dataset() -> Subset[Any]:
    """Other held-out images, for the reported metrics."""
    return Subset(held, held_order[1::2][:TEST])
