"""The workloads that every side trains. It imports nothing of ours or of a peer's."""

import gzip
import json
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's package dataset-fashion-mnist
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Workload(NamedTuple):
    """Peers stop after round `compared_at`, since all their rounds cost alike. Accuracies are compared there."""

    nodes: int
    per_round: int
    examples: int
    batch_size: int
    rounds: int
    compared_at: int
    network: str = "small"
    learning_rate: float = 0.05


WORKLOADS = {
    "device": Workload(nodes=1000, per_round=50, examples=60, batch_size=10, rounds=100, compared_at=25),
    "silo": Workload(nodes=20, per_round=20, examples=3000, batch_size=64, rounds=30, compared_at=5),
    "resnet": Workload(
        nodes=10, per_round=10, examples=3000, batch_size=64, rounds=10, compared_at=5, network="resnet-18"
    ),
}


def network(name):
    if name == "resnet-18":
        from torchvision.models import resnet18

        model = resnet18(num_classes=10)
        model.conv1, model.maxpool = nn.Conv2d(1, 64, 3, padding=1, bias=False), nn.Identity()
        return model
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


@cache
def _read(part):
    pixels, labels = (
        gzip.decompress((FOLDER / f"{part}-{kind}-ubyte.gz").read_bytes()) for kind in ("images-idx3", "labels-idx1")
    )
    return np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def examples(part, rows=slice(None)):
    pixels, labels = _read(part)
    return torch.tensor(pixels[rows]) / 255, torch.tensor(labels[rows], dtype=torch.long)


def share(workload, node):
    return examples("train", slice(node * workload.examples, (node + 1) * workload.examples))


@torch.no_grad()
def accuracy(model):
    """On the test images after the first 500, which the default defence validates on."""
    images, labels = examples("t10k", slice(500, None))
    return float((torch.cat([model.cpu().eval()(it).argmax(1) for it in images.split(500)]) == labels).float().mean())


def asked():
    """A side's arguments: the workload, and a new model in the memory order named."""
    workload, order = WORKLOADS[sys.argv[1]], getattr(torch, sys.argv[2])

    def new_model():
        torch.manual_seed(0)
        return network(workload.network).to(DEVICE, memory_format=order)

    return workload, new_model


def train(model, workload, batches):
    optimizer = torch.optim.SGD(model.train().parameters(), workload.learning_rate)
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()


def report(ends, model, **more):
    """`ends` holds the time at which each round ended."""
    print(json.dumps({"ends": ends, "accuracy": accuracy(model)} | more))
