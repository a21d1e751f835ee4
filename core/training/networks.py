"""Small networks that a defence trains for its own use."""

from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedledger.protocol.layout import Weights
from fedledger.training import state_dict

Network = TypeVar("Network", bound=nn.Module)


def perceptron(*sizes: int, bias: bool = True) -> nn.Sequential:
    """Builds a multilayer perceptron with these layer sizes, and a leaky ReLU between layers."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs, bias=bias), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Takes one optimiser step on a loss."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def filled(network: Network, arrays: Weights) -> Network:
    """Loads recorded weights into a network, after checking them, since an aggregator under audit supplies them."""
    own = network.state_dict()
    for name, tensor in own.items():
        if arrays[name].shape != tensor.shape or not np.isfinite(arrays[name]).all():
            raise ValueError("the recorded detector is not of this screen's kind")
    state_dict.load(network, {name: arrays[name] for name in own})
    return network.eval().requires_grad_(False)
