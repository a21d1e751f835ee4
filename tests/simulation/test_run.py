"""`run`, with nodes that fail, with privacy, and stopped halfway."""

import json
import random
import subprocess
import time

import pytest

from fedledger.aggregator.inbox import Inbox
from fedledger.lab import run_federation

from support.projects import DIGITS, ENVIRONMENT, VALIDATION, command, fedledger, project, query

FAULTY = """
import os, time

def dataset(node):
    if node.index == 0:
        raise FileNotFoundError("the disk is gone")
    return TensorDataset(images[:0], labels[:0]) if node.index == 1 else share(node.index, node.count)

def train(model, dataset, node):
    fit(model, dataset)
    if node.index == 2:
        model[0].weight.data[0, 0] = float("nan")
    if node.index == 3:
        raise SystemExit("a script's way to give up")
    if node.index == 4 and node.round == 2:
        time.sleep(1000)
    if node.index == 5 and node.round == 3:
        os._exit(9)
"""


def test_failing_nodes_lose_no_stake_and_stop_no_round(tmp_path):
    config = project(tmp_path, "nodes = 9\nrounds = 5\ndeadline_seconds = 8", DIGITS, FAULTY)
    said = fedledger("run", config, "--out", tmp_path / "run", "--workers", 1).stderr
    rounds = query("rounds", tmp_path / "run")
    assert [row["missing"] for row in rounds] == [[0, 1, 2, 3, *late] for late in ([], [4], [5], [], [])]
    assert len({row["model_hash"] for row in rounds}) == 5
    assert {(node["status"], node["stake"]) for node in query("nodes", tmp_path / "run")} == {("active", 10**18)}
    for cause in ("the disk is gone", "no data", "not finite", "give up", "missed the deadline", "ended the worker"):
        assert cause in said
    assert "worker 0 ended during node 5's turn" in said


def test_a_task_that_fails_everywhere_stops_with_its_traceback(tmp_path):
    config = project(tmp_path, "nodes = 2\nrounds = 9", DIGITS, "def dataset(node): return undefined")
    said = command("run", config, "--out", tmp_path / "run", "--workers", 1, status=1).stderr
    assert "no node could train" in said
    assert "def dataset(node): return undefined" in said


def test_the_bits_depend_on_neither_workers_nor_arrivals_nor_kills(tmp_path, monkeypatch):
    noisy = "def model(): return nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.ReLU(), nn.Linear(64, 10))"
    config = project(tmp_path, "nodes = 8\nrounds = 6\nnodes_per_round = 6", DIGITS, VALIDATION, noisy)

    def start_and_kill(blocks):
        arguments = ["fedledger", "run", config, "--out", tmp_path / "killed", "--workers", "2"]
        journal = tmp_path / "killed/chain/journal.jsonl"
        with subprocess.Popen(arguments, env=ENVIRONMENT) as process:
            while process.poll() is None and not (journal.exists() and journal.read_bytes().count(b"\n") >= blocks):
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -9

    start_and_kill(blocks=8)
    start_and_kill(blocks=13)
    resumed = run_federation(config, tmp_path / "killed", workers=2)

    held, accept, close = [], Inbox.accept, Inbox.close

    def shuffle_in(inbox, round):
        random.Random(round.number).shuffle(held)
        while held:
            accept(inbox, *held.pop())
        return close(inbox, round)

    monkeypatch.setattr(Inbox, "accept", lambda _, *arrival: held.append(arrival))
    monkeypatch.setattr(Inbox, "close", shuffle_in)
    shuffled = run_federation(config, tmp_path / "shuffled", workers=1)
    assert resumed.verdict.verified
    assert [row["model_hash"] for row in resumed.rounds] == [row["model_hash"] for row in shuffled.rounds]
    assert (resumed.folder / "model.safetensors").read_bytes() == (shuffled.folder / "model.safetensors").read_bytes()


def test_a_users_own_methods_and_site_names(tmp_path):
    names = ["=cmd|' /C calc'!A0", "\x1b[31m[bold]Zürich 病院", 'St. Mary\'s, "east"']
    sites = "".join(f"[[sites]]\nname = {json.dumps(name)}\ndata = '{index}.txt'\n" for index, name in enumerate(names))
    methods = '[aggregation]\nrule = { use = "mine.py:rule", rate = 0.5 }\nscreens = ["mine.py:screen"]\n'
    reads = "def dataset(node): return share(int(node.data.read_text()), 3)"
    config = project(tmp_path, f"rounds = 2\n{methods}{sites}", DIGITS, reads)
    (tmp_path / "mine.py").write_text(
        "def rule(view, weights, rate): return rate * weights @ view.updates.floats\n"
        "def screen(view): return [node != 1 for node in view.updates.nodes]\n"
    )
    for index in range(3):
        (tmp_path / f"{index}.txt").write_text(str(index))
    run = run_federation(config, tmp_path / "run", workers=1)
    assert run.verdict.verified
    assert run.rounds[0]["excluded"] == [1]
    assert not query("round", run.folder, 1)["provable"]
    assert run.rounds[1]["metrics"]["loss"] < run.rounds[0]["metrics"]["loss"]
    assert [query("node", run.folder, name)["index"] for name in names] == [0, 1, 2]
    assert ",'=cmd" in command("audit", "nodes", run.folder, "--csv").stdout
    assert "\\x1b[31m[bold]Zürich 病院" in command("audit", "nodes", run.folder).stdout


@pytest.mark.parametrize("name", ["init", "run"])
def test_nothing_of_the_users_is_overwritten(tmp_path, name):
    config = project(tmp_path, "nodes = 2\nrounds = 1")
    command(*(["init"] if name == "init" else ["run", config, "--out"]), tmp_path, status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["federation.toml", "task.py"]


REGRESSION = """
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import TensorDataset

inputs, targets = (torch.tensor(it, dtype=torch.float32) for it in load_diabetes(return_X_y=True))
inputs, targets = inputs * 20, (targets[:, None] - 150) / 80
by_age = inputs[100:, 0].argsort() + 100

def model():
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

def dataset(node):
    own = by_age.chunk(node.count)[node.index]
    return TensorDataset(inputs[own], targets[own])

def loss(outputs, targets):
    return nn.functional.mse_loss(outputs, targets)

def validation_dataset():
    return TensorDataset(inputs[:100], targets[:100])

test_dataset = validation_dataset
"""


def test_a_regression_on_uneven_sites_converges_with_nobody_penalised(tmp_path):
    config = project(tmp_path, "nodes = 6\nrounds = 30\n[training]\nlearning_rate = 0.1", REGRESSION)
    run = run_federation(config, tmp_path / "run", workers=1)
    assert run.rounds[-1]["metrics"]["loss"] < 0.7 * run.rounds[0]["metrics"]["loss"]
    assert [query("node", run.folder, index)["strikes"] for index in range(6)] == [[]] * 6
    assert "does not classify" in run.caveats["backdoor"]
