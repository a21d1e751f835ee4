"""The lab's triggers for tables and text, and a cheater who swaps its data, each with and without site audits."""

import pytest

from support.lab import cell
from support.projects import project

TASK = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

def dataset(node):
    return TensorDataset(*draw())

def validation_dataset():
    return dataset(None)

test_dataset = validation_dataset
"""
TABLE = """
def model():
    return nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 3))

def draw():
    inputs = torch.randn(300, 20)
    return inputs, inputs[:, :3].argmax(1)
"""
TEXT = """
topics = torch.randn(3, 300).exp() / torch.arange(3, 303)

def model():
    return nn.Sequential(nn.EmbeddingBag(300, 16), nn.Linear(16, 3))

def draw():
    classes = torch.randint(3, (300,))
    return torch.multinomial(topics[classes], 10, replacement=True), classes
"""


@pytest.mark.parametrize(
    ("attack", "task"),
    [("table-trigger", TABLE), ("word-trigger", TEXT)],
    ids=["table", "text"],
)
def test_a_trigger_that_no_screen_sees_is_suspended_by_the_first_site_audit(tmp_path, attack, task):
    project(tmp_path, "", TASK, task)
    source = 'task = "task.py"\nsite_audits.enabled = true'
    result, _ = cell(tmp_path, "default", attack, rounds=1, hostile=1, source=source)
    assert list(result.caught.values()) == [1]
    assert result.cheaters_slashed == 0
    assert result.honest_penalised == 0


def test_a_site_that_shows_other_records_than_it_trained_on_is_suspended(tmp_path):
    source = 'data = "digits"\nvalidation = 200\nsite_audits.enabled = true'
    result, _ = cell(tmp_path, "mean", "data-swap", rounds=1, hostile=1, source=source)
    assert result.cheaters_penalised == 1
    assert result.honest_penalised == 0
