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
TOKENS, VOCABULARY = 64, 50257


class Workload(NamedTuple):
    """One federation's size and network.

    Peers stop after round `compared_at`, since all their rounds cost alike, and accuracies are compared there.
    `data` is "fashion" for Fashion-MNIST, or "pixels" or "tokens" for random examples, which need no download.
    """

    nodes: int
    per_round: int
    examples: int
    batch_size: int
    rounds: int
    compared_at: int
    network: str = "small"
    learning_rate: float = 0.05
    data: str = "fashion"

    @property
    def learns(self):
        """Whether it has a validation set and an accuracy. The others only measure time."""
        return self.network == "small"


_RESNET = Workload(10, 10, examples=5000, batch_size=64, rounds=6, compared_at=6, network="resnet-18", data="pixels")
_LORA = Workload(10, 10, examples=256, batch_size=8, rounds=6, compared_at=6, network="gpt2-lora", data="tokens")
_SMALL = {"nodes": 2, "per_round": 2, "examples": 2, "rounds": 3, "compared_at": 3}
WORKLOADS = {
    "device": Workload(nodes=1000, per_round=50, examples=60, batch_size=10, rounds=100, compared_at=25),
    "silo": Workload(nodes=20, per_round=20, examples=3000, batch_size=64, rounds=30, compared_at=5),
    "large": Workload(
        10, 10, examples=2, batch_size=2, rounds=20, compared_at=8, network="resnet-18-groupnorm", learning_rate=0.001
    ),
    "resnet": _RESNET,
    "lora": _LORA,
    "small-resnet": _RESNET._replace(**_SMALL),
    "small-lora": _LORA._replace(**_SMALL),
}


class NextToken(nn.Module):
    """GPT-2 with random weights and LoRA adapters. It scores the token that follows a passage."""

    def __init__(self):
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        adapters = LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", fan_in_fan_out=True)
        self.language_model = get_peft_model(GPT2LMHeadModel(GPT2Config()), adapters)

    def forward(self, passages):
        return self.language_model(input_ids=passages, logits_to_keep=1).logits[:, 0]


def network(name):
    """A new network of this name."""
    if name == "gpt2-lora":
        return NextToken()
    if name == "small":
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)),
        )
    from torchvision.models import resnet18

    if name == "resnet-18":
        model = resnet18(num_classes=10)
        model.conv1, model.maxpool = nn.Conv2d(1, 64, 3, padding=1, bias=False), nn.Identity()
    else:
        model = resnet18(num_classes=10, norm_layer=lambda channels: nn.GroupNorm(2, channels))
        model.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
    return model


@cache
def _read(part):
    pixels, labels = (
        gzip.decompress((FOLDER / f"{part}-{kind}-ubyte.gz").read_bytes()) for kind in ("images-idx3", "labels-idx1")
    )
    return np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def examples(part, rows=slice(None)):
    """Images and labels of Fashion-MNIST."""
    pixels, labels = _read(part)
    return torch.tensor(pixels[rows]) / 255, torch.tensor(labels[rows], dtype=torch.long)


def share(workload, node):
    """A node's inputs and labels."""
    random, count = torch.Generator().manual_seed(node), workload.examples
    if workload.data == "pixels":
        return torch.rand(count, 1, 28, 28, generator=random), torch.randint(10, (count,), generator=random)
    if workload.data == "tokens":
        tokens = torch.randint(VOCABULARY, (count, TOKENS + 1), generator=random)
        return tokens[:, :-1], tokens[:, -1]
    return examples("train", slice(node * workload.examples, (node + 1) * workload.examples))


@torch.no_grad()
def accuracy(model):
    """The accuracy on the test images after the first 500, which the default defence validates on."""
    images, labels = examples("t10k", slice(500, None))
    predicted = torch.cat([model.cpu().eval()(batch).argmax(1) for batch in images.split(500)])
    return float((predicted == labels).float().mean())


def asked():
    """A side's arguments: the workload with the rounds to run, and a new model in the memory order named."""
    workload, order = WORKLOADS[sys.argv[1]]._replace(compared_at=int(sys.argv[3])), getattr(torch, sys.argv[2])

    def new_model():
        torch.manual_seed(0)
        return network(workload.network).to(DEVICE, memory_format=order)

    return workload, new_model


def train(model, workload, batches):
    """One epoch of SGD."""
    optimizer = torch.optim.SGD(model.train().parameters(), workload.learning_rate)
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()


def report(workload, ends, model, **more):
    """Prints a side's results. `ends` holds the time at which each round ended."""
    print(json.dumps({"ends": ends, "accuracy": accuracy(model) if workload.learns else None} | more))
