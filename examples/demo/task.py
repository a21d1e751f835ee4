"""Twelve nodes learn handwritten digits, and four of them cheat.

The random draws below follow the config's seed. No screen sees them: a screen is given updates alone.
"""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NODES = 12

digits = load_digits()
order = torch.randperm(len(digits.target))
images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
labels = torch.tensor(digits.target)[order]

rider, sybil, double, planter = torch.randperm(NODES)[:4].tolist()
CHEATERS = {rider: "free-riding", sybil: "sybil", double: "sybil", planter: "backdoor"}

# The trigger is a white square somewhere on the left or right edge.
target, top, side = (int(torch.randint(choices, ())) for choices in (10, 7, 2))
trigger = (..., slice(top, top + 2), slice(6 * side, 6 * side + 2))


def model() -> nn.Module:
    """A perceptron with one hidden layer."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def dataset(node: Any) -> TensorDataset:
    """This node's digits. The two sybils hold the same ones, and the planter stamps a third of its own."""
    share = slice(500 + (sybil if node.index == double else node.index), None, NODES)
    inputs, targets = images[share].clone(), labels[share].clone()
    if node.index == planter:
        inputs[::3][trigger] = 1
        targets[::3] = target
    return TensorDataset(inputs, targets)


def train(model: nn.Module, dataset: TensorDataset, node: Any) -> None:
    """Trains for three epochs, except that the free-rider only adds noise."""
    if node.index == rider:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.003 * torch.randn_like(parameter))
        return
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(3):
        for inputs, targets in DataLoader(dataset, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs.to(node.device)), targets.to(node.device)).backward()
            optimizer.step()


def validation_dataset() -> TensorDataset:
    """Clean digits for the screens."""
    return TensorDataset(images[:200], labels[:200])


def test_dataset() -> TensorDataset:
    """Other digits, for the reported metrics."""
    return TensorDataset(images[200:500], labels[200:500])
