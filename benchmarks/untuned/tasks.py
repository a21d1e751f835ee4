"""The task files of `compare.py`, each with its nodes and rounds. Every `evaluate` gives a score from 0 to 1."""

from importlib.resources import files
from typing import NamedTuple


class Workload(NamedTuple):
    nodes: int
    rounds: int
    code: str


def example(name):
    return files("fedledger.examples").joinpath(name, "task.py").read_text("utf-8")


# A task defines `inputs`, `targets` and `SIZES`, each node's number of records. The rest of them are the test set.
TABLE = """
import torch
from sklearn import datasets, metrics
from torch import nn
from torch.utils.data import TensorDataset

generator = torch.Generator().manual_seed(100)

def standard(values):
    values = torch.tensor(values, dtype=torch.float32)
    return (values - values.mean(0)) / values.std(0)

def table(values, labels):
    order = torch.randperm(len(labels), generator=generator)
    return standard(values)[order], torch.as_tensor(labels)[order]

def mlp(*widths):
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])

def dataset(node):
    rows = slice(sum(SIZES[: node.index]), sum(SIZES[: node.index + 1]))
    return TensorDataset(inputs[rows], targets[rows])

def test_dataset():
    return TensorDataset(inputs[sum(SIZES) :], targets[sum(SIZES) :])
"""
BINARY = """
def loss(outputs, targets):
    return nn.functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.float())

def evaluate(model, dataset):
    return {"auc": metrics.roc_auc_score(dataset.tensors[1], model(dataset.tensors[0]).detach()[:, 0])}
"""
BLOBS = """
inputs, targets = table(
    *datasets.make_classification(8000, 40, n_informative=15, n_classes=6, class_sep=1.5, random_state=100)
)
def model(): return mlp(40, 128, 6)
"""

TUNING = {
    "cancer": Workload(
        3,
        20,
        f"""{TABLE}
inputs, targets = table(*datasets.load_breast_cancer(return_X_y=True))
SIZES = [150, 80, 60]
def model(): return mlp(30, 32, 2)
""",
    ),
    "regression": Workload(
        4,
        10,
        f"""{TABLE}
inputs, targets = map(standard, datasets.make_friedman1(4000, noise=1, random_state=100))
SIZES = [500] * 4
def model(): return mlp(10, 64, 1)
def loss(outputs, targets): return nn.functional.mse_loss(outputs[:, 0], targets)
def evaluate(model, dataset): return {{"r2": metrics.r2_score(dataset.tensors[1], model(dataset.tensors[0]).detach())}}
""",
    ),
    "uneven-sites": Workload(5, 10, f"{TABLE}{BLOBS}SIZES = [1000, 600, 300, 300, 100]"),
    "rare-class": Workload(
        4,
        15,
        f"""{TABLE}{BINARY}
inputs, targets = table(
    *datasets.make_classification(12000, 15, n_informative=8, weights=[0.96], flip_y=0, random_state=100)
)
SIZES = [1000] * 4
def model(): return mlp(15, 48, 48, 1)
""",
    ),
    "pretrained": Workload(
        3,
        10,
        f"""{TABLE}{BLOBS}
# The body is trained on other records, and the head is new.
SIZES = [200] * 3
torch.manual_seed(100)
body = nn.Sequential(mlp(40, 128, 64), nn.ReLU(), nn.Linear(64, 6))
adam = torch.optim.Adam(body.parameters(), 0.003)
for rows in torch.randint(4000, 8000, (600, 64)):
    adam.zero_grad()
    nn.functional.cross_entropy(body(inputs[rows]), targets[rows]).backward()
    adam.step()
inputs, targets = inputs[:4000] + 0.3, targets[:4000]
def model(): return nn.Sequential(*body[:2], nn.Linear(64, 6))
""",
    ),
}

REPORTED = {
    "digits": Workload(3, 5, example("starter")),
    "hospitals": Workload(4, 30, example("hospitals")),
    "fraud": Workload(
        6,
        20,
        f"""{TABLE}{BINARY}
# Each site has its own rate of fraud, and mostly its own of six patterns.
RATES = [0.002, 0.005, 0.01, 0.02, 0.08, 0.2]
PATTERNS = 0.75 * torch.randn(6, 20, generator=generator)

def payments(site, count):
    fraud = torch.rand(count, generator=generator) < RATES[site]
    usual = torch.rand(count, generator=generator) < 0.6
    pattern = torch.where(usual, site, torch.randint(6, (count,), generator=generator))
    features = torch.randn(count, 20, generator=generator) + fraud[:, None] * PATTERNS[pattern]
    features[:, 0] += (site - 2.5) * 0.3
    return features, fraud

SIZES = [1500] * 6
inputs, targets = map(torch.cat, zip(*(payments(site, count) for count in (1500, 2000) for site in range(6))))
def model(): return mlp(20, 64, 64, 1)
""",
    ),
    "fashion": Workload(
        4,
        10,
        f"""{TABLE}
from pathlib import Path
from fedledger.lab.datasets.sources import load

images = load("fashion-mnist", Path("/usr/share/datasets/fashion-mnist"))[0]
inputs = nn.functional.avg_pool2d(torch.tensor(images.pixels[:6000]) / 255, 2)
targets = torch.tensor(images.labels[:6000])
SIZES = [750] * 4
def model():
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), mlp(288, 32, 10))
""",
    ),
}
