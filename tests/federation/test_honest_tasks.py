"""Honest federations that look guilty to a careless screen. No node may get a penalty."""

import pytest

from fedledger.auditor.target import Target
from fedledger.config import Config
from fedledger.folder import Folder
from fedledger.lab.attacks.attack import Cast
from fedledger.lab.attacks.innocents import Ordinary
from fedledger.lab.federation.run import run_on
from fedledger.lab.grid.theatre import Theatre
from fedledger.learning.task import Task
from fedledger.progress import silent

from support.projects import DIGITS, VALIDATION, project

SYNTHETIC = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))

def labels(count, share=0.5):
    return (torch.rand(count) < share).long()

def dataset(node):
    targets = labels(300, (node.index + 1) / (node.count + 1))
    return TensorDataset(draw(targets), targets)

def validation_dataset():
    targets = labels(300)
    return TensorDataset(draw(targets), targets)
"""
TASKS = {
    "a table with a few telling columns": SYNTHETIC
    + """
def draw(targets):
    return torch.randn(len(targets), 64) + targets[:, None] * (torch.arange(64) < 3)
""",
    "images whose class is one small spot": SYNTHETIC
    + """
def draw(targets):
    images = torch.rand(len(targets), 1, 8, 8) / 2
    images[targets == 1, :, 2:4, 2:4] = 1
    return images
""",
    "one node fits perfectly": SYNTHETIC
    + """
def draw(targets):
    return torch.randn(len(targets), 64)

def train(model, dataset, node):
    optimizer, (inputs, targets) = torch.optim.SGD(model.parameters(), 0.1), dataset.tensors
    (nn.functional.cross_entropy(model(inputs), targets) * (node.index > 0)).backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    "every node has the same data": DIGITS + VALIDATION + "def dataset(node): return share(0, 6)",
    "a model with dropout in eval mode, that changes its input": DIGITS
    + VALIDATION
    + "def forward(model, batch): return model(nn.functional.dropout(batch[0].mul_(2), 0.3)), batch[1]",
    "every node adds noise": DIGITS
    + VALIDATION
    + """
def train(model, dataset, node):
    fit(model, dataset)
    for parameter in model.parameters():
        parameter.data += 0.01 * (1 + node.index) * torch.randn_like(parameter)
""",
    "one node nearly diverges, under a model that checks its outputs": DIGITS
    + VALIDATION
    + """
def forward(model, batch):
    return torch.distributions.Categorical(logits=model(batch[0])).logits, batch[1]

def train(model, dataset, node):
    fit(model, dataset)
    for parameter in model.parameters():
        parameter.data *= 1e22 if node.index == 0 else 1
""",
}


@pytest.mark.parametrize("name", TASKS)
def test_nobody_is_penalised(tmp_path, name):
    config = Config.load(project(tmp_path, "nodes = 6\nrounds = 10\n[training]\nlearning_rate = 0.1", TASKS[name]))
    run = run_on(Theatre(Ordinary(), Cast(Task(config), 0)), config, Folder(tmp_path / "run"), silent)
    assert [node["penalties"] for node in run.nodes] == [[]] * 6, [
        it.strikes for it in Target.named(run.folder).trail().nodes
    ]
    assert run.verdict.verified
