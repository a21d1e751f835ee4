"""Awkward models, beside a plain float average of the same local training."""

import pytest
import torch
from safetensors.torch import load_model

from fedledger.config.schema import Config
from fedledger.lab import run_federation
from fedledger.training.local_loop import LocalOptimizer
from fedledger.training.task import Task

from support.projects import DIGITS, VALIDATION, project

CONVOLUTIONAL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 8, 3, padding=1).requires_grad_(False)
        self.conv, self.norm, self.head = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Linear(288, 10)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("seen", torch.tensor(2**60 + 1))
        self.register_buffer("flags", torch.tensor([False, True]))
        self.register_buffer("mask", torch.tensor([0, float("-inf")]))

    def forward(self, inputs):
        if self.training:
            self.seen += 1
            self.flags[0] = True
        features = self.norm(self.conv(self.stem(inputs.view(-1, 1, 8, 8)))).relu()
        return self.gain * self.head(features.view(len(inputs), -1))

def model():
    return Net()
"""
TIED_EMBEDDINGS = """
images = (images * 3).round().long() + 4 * torch.arange(64) + 10

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, 16, sparse=False), nn.Linear(16, 5000, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens):
        return self.head(self.embed(tokens).sum(1) / 3)[:, :10]

def model():
    return Net()

def optimizer(parameters):
    return torch.optim.Adam(parameters, 0.01)
"""
BFLOAT16 = """
images = images.bfloat16()

def model():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)).bfloat16()
"""
ROUNDS, NODES = 4, 3


def accuracy(task, model):
    inputs, targets = task.module.test_dataset().tensors
    return (model.eval()(inputs).argmax(1) == targets).float().mean().item()


def plain_average(task):
    state = task.model().state_dict()
    for _ in range(ROUNDS):
        states = []
        for index in range(NODES):
            model, data = task.model(), task.module.share(index, NODES)
            model.load_state_dict(state)
            optimizer = LocalOptimizer(task, model, 1)
            for inputs, targets in torch.utils.data.DataLoader(data, 15, shuffle=True, drop_last=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
            states.append(model.state_dict())
        state = {
            name: torch.stack([it[name].double() for it in states]).mean(0).to(state[name].dtype) for name in state
        }
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize("kind", [CONVOLUTIONAL, TIED_EMBEDDINGS, BFLOAT16], ids=["buffers", "tied", "bfloat16"])
def test_it_trains_like_a_float_average_and_verifies(tmp_path, kind):
    # Batches of 15 leave two of the nodes a last batch of one example.
    settings = f"nodes = {NODES}\nrounds = {ROUNDS}\n[training]\nbatch_size = 15\nlearning_rate = 0.1"
    config = project(tmp_path, settings, DIGITS, VALIDATION, kind)
    run, task = run_federation(config, tmp_path / "run", workers=1), Task(Config.load(config))
    model = task.model()
    load_model(model, run.folder / "model.safetensors")
    assert run.verdict.verified
    assert [row["included"] for row in run.rounds] == [[0, 1, 2]] * ROUNDS
    assert accuracy(task, model) > accuracy(task, plain_average(task)) - 0.03 > 0.75
    if kind is CONVOLUTIONAL:
        assert model.seen.item() == 2**60 + 1 + ROUNDS * 31
        assert model.flags.all()
        assert model.mask.tolist() == [0, float("-inf")]
        assert torch.equal(model.stem.weight, task.model().stem.weight)
        assert b"stem" not in (run.folder / "store/rounds/00001/model.safetensors").read_bytes()
