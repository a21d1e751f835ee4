"""Small Fashion-MNIST images at each site. `run.py` writes the files, and `network.txt` names the model."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

HERE = Path(__file__).parent
NETWORK = (HERE / "network.txt").read_text()


class Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter."""

    def __init__(self, inputs, outputs, rank=8):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.lora_A = nn.Linear(inputs, rank, bias=False)
        self.lora_B = nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, inputs):
        return self.base(inputs) + 2 * self.lora_B(self.lora_A(inputs))


def model():
    if NETWORK == "normalised":
        hidden = [nn.Linear(196, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))
    if NETWORK == "adapted":
        return nn.Sequential(nn.Flatten(), Adapted(196, 64), nn.ReLU(), Adapted(64, 10))
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10))


def read(path):
    arrays = load_file(path)
    return TensorDataset(arrays["images"], arrays["labels"].to(torch.long))


def dataset(node):
    return read(HERE / f"train-{node.index}.safetensors")


def holdout(node):
    return read(HERE / f"holdout-{node.index}.safetensors")


def validation_dataset():
    return read(HERE / "validation.safetensors")


def test_dataset():
    return read(HERE / "test.safetensors")
