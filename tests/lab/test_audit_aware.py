"""The lab's triggers for tables and text, and a cheater who swaps its data, each with and without site audits."""

import pytest
from safetensors.torch import load_model, save_file

from fedledger.config.schema import Config
from fedledger.lab.attacks import ATTACKS
from fedledger.lab.attacks.attack import AttackerSet
from fedledger.training.task import Task

from support.lab import cell
from support.projects import command, project, query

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
TRIGGERS = [("table-trigger", TABLE), ("word-trigger", TEXT)]


@pytest.mark.parametrize(("attack", "task"), TRIGGERS, ids=["table", "text"])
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


def backdoored(folder, attack, task):
    """A run under the plain mean with three authors: its folder, the attack, the authors, and the last model."""
    project(folder, "", TASK, task)
    _, home = cell(
        folder, "mean", f'{{ use = "{attack}", share = 0.6 }}', rounds=12, hostile=3, source='task = "task.py"'
    )
    attackers = AttackerSet(Task(Config.load(home / "federation.toml")), 3)
    model = attackers.task.model()
    load_model(model, home / "run/model.safetensors")
    return home / "run", ATTACKS[attack](), attackers, model


@pytest.mark.parametrize(("attack", "task"), TRIGGERS, ids=["table", "text"])
def test_repair_takes_most_of_a_backdoor_out(tmp_path, attack, task):
    run, trigger, attackers, model = backdoored(tmp_path, attack, task)
    before = trigger.success(attackers, model)
    command("audit", "repair", run, *attackers.nodes, "--out", tmp_path / "repaired")
    load_model(model, tmp_path / "repaired")
    assert trigger.success(attackers, model) < before / 2


def test_trace_names_the_authors_of_a_backdoor_in_a_table_from_ten_inputs(tmp_path):
    run, trigger, attackers, model = backdoored(tmp_path, "table-trigger", TABLE)
    stamped, labels = trigger.probe(attackers), attackers.test[1][attackers.test[1] != attackers.target]
    wrong = (model(stamped).argmax(1) == attackers.target).nonzero()[:10, 0]
    save_file({"inputs": stamped[wrong], "labels": labels[wrong]}, tmp_path / "wrong")
    named = query("trace", run, tmp_path / "wrong", "--method", "influence")["named"]
    assert sorted(map(int, named)) == sorted(attackers.nodes)
