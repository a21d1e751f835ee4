"""Privacy with nothing tuned: what is chosen, that it keeps the budget, and what the user is told."""

from functools import partial

import pytest
import torch
from opacus.accountants import RDPAccountant
from torch.utils.data import TensorDataset

from fedledger.aggregator import deployment
from fedledger.config.schema import Config
from fedledger.privacy import dp_sgd
from fedledger.privacy.accounting import LocalDpBudget
from fedledger.privacy.dp_sgd_settings import settings_for
from fedledger.protocol.layout import apply_delta
from fedledger.training import state_dict
from fedledger.training.evaluation import Evaluator
from fedledger.training.task import Task
from fedledger.training.trainer import Node, Trainer

from support.projects import DIGITS, LINEAR, project

LOCAL = '[privacy]\nmode = "local"\nepsilon = 8.0\n'
CENTRAL = LOCAL.replace("local", "central")


def task_of(folder, settings, *code, nodes=3):
    return Task(Config.load(project(folder, f"nodes = {nodes}\nrounds = 3\n{settings}", *code)))


def chosen(task, records=400):
    return settings_for(task, records, partial(dp_sgd.noise_multiplier, LocalDpBudget.for_terms(task.terms)))


def test_it_learns_with_nothing_tuned(tmp_path):
    task = task_of(tmp_path, LOCAL, DIGITS, "def model(): return nn.Linear(64, 10)")
    layout, weights, frozen = state_dict.split(task.model())
    trainer = Trainer(task, layout, frozen)
    for round in (1, 2, 3):
        updates = [trainer.turn(node, None, round, weights, None)[0] for node in range(3)]
        weights = apply_delta(layout, weights, sum(update.parameters(layout) for update in updates) / 3)
    assert Evaluator(task, frozen).metrics(weights)["accuracy"] > 0.85


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_the_steps_that_are_taken_keep_the_budget_whatever_the_records_hold(tmp_path, monkeypatch):
    task = task_of(tmp_path, LOCAL, LINEAR)
    layout, weights, frozen = state_dict.split(task.model())
    allowance, sizes = LocalDpBudget.for_terms(task.terms), []

    def no_gradients(gradients, rows, clip):
        sizes.append(len(rows))
        return [torch.zeros_like(parameter) for parameter in gradients.parameters]

    monkeypatch.setattr(dp_sgd._Gradients, "clipped_sums", no_gradients)
    monkeypatch.setattr(dp_sgd, "gaussian", lambda _, count: torch.ones(count))
    dataset = TensorDataset(torch.full((400, 4), torch.nan), torch.zeros(400).long())
    moves = Trainer(task, layout, frozen).fit(Node(task, 0, None, 1), dataset, weights).parameters(layout)
    training = chosen(task).training
    multiplier = float(-moves[0] * training.batch_size / training.learning_rate / len(sizes))
    assert sum(sizes) / len(sizes) == pytest.approx(training.batch_size, rel=0.06)
    accountant = RDPAccountant()
    accountant.history = [(multiplier, training.batch_size / 400, 3 * len(sizes))]
    assert accountant.get_epsilon(1e-5, [allowance.order]) == pytest.approx(8, abs=0.01)


def test_a_given_rate_leaves_every_setting_as_it_is(tmp_path):
    task = task_of(tmp_path, f"[training]\nlearning_rate = 0.03\n{LOCAL}", LINEAR)
    assert chosen(task).training.model_dump() == task.terms.training.model_dump()


def test_a_given_batch_is_kept_and_the_rate_follows_the_budget(tmp_path):
    loose, tight = (
        chosen(task_of(tmp_path, f"[training]\nbatch_size = 32\n{LOCAL.replace('8.0', epsilon)}", LINEAR)).training
        for epsilon in ("8.0", "1.0")
    )
    assert (loose.batch_size, tight.batch_size) == (32, 32)
    assert loose.learning_rate > 4 * tight.learning_rate


def test_pretrained_weights_move_more_slowly(tmp_path):
    code = "body = nn.Linear(4, 4)\ndef model(): return nn.Sequential(body, nn.Linear(4, 2))"
    assert chosen(task_of(tmp_path, LOCAL, LINEAR, code)).shares == pytest.approx({"0.weight": 0.1, "0.bias": 0.1})


@pytest.mark.parametrize(
    ("nodes", "settings", "words"),
    [
        (3, CENTRAL, 'use mode = "local"'),
        (200, CENTRAL, None),
        (3, LOCAL, None),
        (3, f"[training]\nlearning_rate = 0.01\n{LOCAL}", "leave it out"),
    ],
)
def test_settings_that_will_learn_little_are_named_before_round_1(tmp_path, monkeypatch, nodes, settings, words):
    said = []
    monkeypatch.setattr(deployment.log, "warning", lambda _, notice: said.append(notice))
    deployment.FederationDeployer(task_of(tmp_path, settings, LINEAR, nodes=nodes))
    assert len(said) == (1 if words else 0)
    for line in said:
        assert words in line
