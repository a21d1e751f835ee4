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
    layers = [it for pair in pairwise(sizes) for it in (nn.Linear(*pair, bias=bias), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def filled(network: Network, arrays: Weights) -> Network:
    """The arrays may come from an aggregator under audit."""
    own = network.state_dict()
    if any(arrays[name].shape != it.shape or not np.isfinite(arrays[name]).all() for name, it in own.items()):
        raise ValueError("the recorded detector is not of this screen's kind")
    state_dict.load(network, {name: arrays[name] for name in own})
    return network.eval().requires_grad_(False)
