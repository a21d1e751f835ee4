"""One site's turns with state: `node.state`, local layers, the kept optimiser, SCAFFOLD, Ditto and exact LoRA."""

import logging

import numpy as np
import pytest

from fedledger.aggregator.deployment import FederationDeployer
from fedledger.config.schema import Config
from fedledger.errors import BadInput, TaskFault
from fedledger.protocol.layout import apply_delta
from fedledger.training.carried_state import CarriedState
from fedledger.training.local_layers import split_model
from fedledger.training.preflight import check_node
from fedledger.training.site_state import TurnStart
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

from support.projects import DIGITS, LINEAR, project

NORMALISED = """
def model():
    return nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10))
"""
# Site 0 wants the weight at 0 and site 1 at 1, and the second's loss is four times as steep. The pooled optimum is 0.8.
TWO_PULLS = """
import torch
from torch import nn

def model():
    net = nn.Linear(1, 1, bias=False)
    nn.init.constant_(net.weight, 0.3)
    return net

def dataset(node):
    return [(torch.tensor([1.0 + node.index]), torch.tensor([2.0 * node.index]))]

def loss(outputs, targets):
    return (outputs - targets).square().mean() / 2
"""
OWN_LOOP = """
def train(model, dataset, node):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(20):
        optimizer.zero_grad()
        loss(model(dataset[0][0]), dataset[0][1]).backward()
        optimizer.step()
"""
TWENTY_STEPS = "epochs = 20\nlearning_rate = 0.05\n"


class Sites:
    """FedAvg without a chain."""

    def __init__(self, folder, training, *code, nodes=2):
        self.task = Task(Config.load(project(folder, f"nodes = {nodes}\nrounds = 40\n[training]\n{training}", *code)))
        self.layout, self.weights, self.frozen = split_model(self.task, self.task.model())
        self.trainer, self.states, self.round = Trainer(self.task, self.layout, self.frozen), [b""] * nodes, 0

    def train(self, rounds=1):
        for _ in range(rounds):
            self.round += 1
            self.results = [
                self.trainer.turn_from(TurnStart(state, self.weights), node, None, self.round, self.weights, None)
                for node, state in enumerate(self.states)
            ]
            self.states = [result.state for result in self.results]
            mean = np.mean([result.update.parameters(self.layout) for result in self.results], 0)
            self.weights = apply_delta(self.layout, self.weights, mean)
        return self

    def state(self, node):
        return CarriedState.decode(self.states[node])


def test_a_task_that_keeps_nothing_has_no_state(tmp_path):
    assert Sites(tmp_path, "", LINEAR).train().states == [b"", b""]


def test_each_site_has_its_own_state_and_dataset_reads_it(tmp_path):
    code = """
    def dataset(node):
        return share(node.state.get("seen", [0])[-1] // 10, 10)

    def train(model, dataset, node):
        fit(model, dataset)
        node.state.setdefault("seen", []).append(10 * node.round + node.index)
        node.state["first label"] = dataset[0][1]
    """
    sites = Sites(tmp_path, "", DIGITS, code).train(3)
    assert sites.state(0).loop.own["seen"] == [10, 20, 30]
    assert sites.state(1).loop.own["seen"] == [11, 21, 31]
    assert sites.state(1).loop.own["first label"] == sites.task.module.labels[402]


def test_dataset_cannot_write_to_the_state(tmp_path):
    with pytest.raises(TaskFault, match="only train"):
        Sites(tmp_path, "", DIGITS, "def dataset(node): node.state['calls'] = 1").train()


@pytest.mark.parametrize("nodes_between", [0, 1])
def test_a_turn_is_a_function_of_its_state_on_any_trainer(tmp_path, nodes_between):
    settings = 'momentum = 0.9\nkeep_optimizer = true\nscaffold = true\nditto = 0.1\nlocal_layers = ["BatchNorm*"]'
    sites = Sites(tmp_path, settings, DIGITS, NORMALISED, nodes=4).train(2)
    # A model's file gives its tensors in no fixed order.
    start, weights = TurnStart(sites.states[3], sites.weights), dict(reversed(sites.weights.items()))
    trainer, original = Trainer(sites.task, sites.layout, sites.frozen), sites.train().results[3]
    for node in range(nodes_between):
        trainer.turn(node, None, 1, weights, None)
    replayed = trainer.turn_from(start, 3, None, 3, weights, None)
    assert replayed.update.values.tobytes() == original.update.values.tobytes()
    assert replayed.state == original.state


@pytest.mark.parametrize("optimizer", ["", "def optimizer(parameters): return torch.optim.Adam(parameters, 0.01)"])
def test_two_turns_with_a_kept_optimiser_equal_one_of_twice_the_length(tmp_path, optimizer):
    def weight(training, rounds):
        sites = Sites(tmp_path, f"momentum = 0.9\n{training}", TWO_PULLS, optimizer, nodes=1)
        return sites.train(rounds).weights["weight"].item()

    at_once = weight("epochs = 6", 1)
    assert weight("epochs = 3\nkeep_optimizer = true", 2) == pytest.approx(at_once, abs=1e-5)
    assert weight("epochs = 3", 2) != pytest.approx(at_once, abs=1e-4)


def test_a_kept_state_of_another_optimiser_is_dropped(tmp_path):
    before = Sites(tmp_path / "sgd", "momentum = 0.9\nkeep_optimizer = true", LINEAR).train()
    adam = "def optimizer(parameters): return torch.optim.Adam(parameters)"
    amended = Sites(tmp_path / "adam", "keep_optimizer = true", LINEAR, adam)
    amended.states = before.states
    assert amended.train().state(0).loop.optimizer["kind"][0] == "Adam"


@pytest.mark.parametrize("code", ["", OWN_LOOP], ids=["default loop", "own loop"])
def test_scaffold_removes_most_of_fedavgs_drift(tmp_path, code):
    def miss(setting):
        return abs(Sites(tmp_path, TWENTY_STEPS + setting, TWO_PULLS, code).train(30).weights["weight"].item() - 0.8)

    assert miss("") > 0.15
    assert miss("scaffold = true") < 0.04


@pytest.mark.parametrize("code", ["", OWN_LOOP], ids=["default loop", "own loop"])
def test_ditto_finds_its_objectives_minimum_and_changes_no_update(tmp_path, code):
    plain, ditto = (
        Sites(tmp_path, TWENTY_STEPS + setting, TWO_PULLS, code).train(12) for setting in ("", "ditto = 2.0")
    )
    shared = plain.weights["weight"].item()
    assert ditto.weights["weight"].item() == shared
    assert ditto.state(0).personal["weight"].item() == pytest.approx(2 * shared / (1 + 2), abs=1e-4)
    assert ditto.state(1).personal["weight"].item() == pytest.approx((4 + 2 * shared) / (4 + 2), abs=1e-4)


def test_ditto_trains_the_personal_model_on_a_stream_too(tmp_path):
    stream = "examples = dataset\ndef dataset(node): yield from examples(node)"
    sites = Sites(tmp_path, "ditto = 0.0\nlearning_rate = 0.1", TWO_PULLS, stream).train(2)
    assert sites.state(0).personal["weight"].item() == pytest.approx(0.3 * 0.9**2)


def test_a_personal_model_that_diverges_stays_as_it_was_and_the_update_is_sent(tmp_path, caplog):
    code = """
    calls, honest = [], train
    def train(model, dataset, node):
        honest(model, dataset, node)
        calls.append(1)
        if len(calls) == 4:
            model.weight.data *= float("nan")
    """
    sites = Sites(tmp_path, "ditto = 0.1", TWO_PULLS, OWN_LOOP, code, nodes=1).train()
    before = sites.state(0).personal["weight"]
    logging.getLogger("fedledger.training.stateful_turn").addHandler(caplog.handler)
    assert sites.train().state(0).personal["weight"] == before
    assert "personal model diverged" in caplog.text


@pytest.mark.parametrize("setting", ["scaffold = true", "ditto = 0.1"])
def test_a_loop_without_an_optimiser_is_refused_before_the_site_stakes(tmp_path, setting):
    task = Sites(tmp_path, setting, DIGITS, "def train(model, dataset, node): fit(model, dataset)").task
    with pytest.raises(BadInput, match=r"torch\.optim"):
        check_node(task, 0, None)


@pytest.mark.parametrize("pattern", ["BatchNorm*", "BatchNorm1d", "_NormBase", "1", "1.*"])
def test_local_layers_are_in_no_update_and_go_on_from_turn_to_turn(tmp_path, pattern):
    sites = Sites(tmp_path, f'local_layers = ["{pattern}"]\nbatch_size = 100', DIGITS, NORMALISED).train(2)
    assert [tensor.name for tensor in sites.layout.tensors] == ["0.weight", "0.bias", "3.weight", "3.bias"]
    first, second = (sites.state(node).local_layers for node in (0, 1))
    assert first["1.num_batches_tracked"] == 2 * 7
    assert not np.array_equal(first["1.weight"], second["1.weight"])


def test_a_site_reports_its_holdout_with_its_own_local_layers(tmp_path):
    code = """
    def holdout(node): return share(0, 9)
    def evaluate(model, dataset): return {"batches": float(model[1].num_batches_tracked)}
    """
    sites = Sites(tmp_path, 'local_layers = ["1"]\nbatch_size = 100', DIGITS, NORMALISED, code).train(2)
    assert sites.results[0].metadata.holdout == {"batches": 7}


ADAPTED = """
class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(64, 10).requires_grad_(False)
        self.lora_A, self.lora_B = nn.Parameter(torch.randn(4, 64) / 8), nn.Parameter(torch.zeros(10, 4))

    def forward(self, inputs):
        return self.base(inputs) + inputs @ (self.lora_B @ self.lora_A).T

def model():
    return Adapted()

def dataset(node):
    return TensorDataset(images[labels % 2 == node.index], labels[labels % 2 == node.index])
"""


def test_merged_lora_weights_are_the_sites_mean_only_if_averaged_exactly(tmp_path):
    def miss(setting):
        sites = Sites(tmp_path, f"learning_rate = 0.2\n{setting}", DIGITS, ADAPTED)
        before = sites.weights | sites.frozen
        trained = [
            apply_delta(sites.layout, before, it.update.parameters(sites.layout)) for it in sites.train().results
        ]
        *own, merged = (weights["lora_B"] @ weights["lora_A"] for weights in (*trained, sites.weights | sites.frozen))
        return np.abs(merged - np.mean(own, 0)).max() / np.abs(merged).max()

    assert miss("") > 0.05
    assert miss("exact_lora = true") < 1e-6


def test_an_adapter_whose_a_starts_at_zero_keeps_a_and_freezes_b(tmp_path):
    swapped = ADAPTED.replace("torch.randn(4", "torch.zeros(4").replace("torch.zeros(10", "torch.randn(10")
    assert list(Sites(tmp_path, "exact_lora = true", DIGITS, swapped).weights) == ["lora_A"]


@pytest.mark.parametrize(
    ("setting", "code", "words"),
    [
        (
            'local_layers = ["batchnorm"]',
            NORMALISED,
            r"names no layer that trains; the model has 0 \(Linear\), 1 \(Batch",
        ),
        ('local_layers = ["*"]', NORMALISED, "nothing would be shared"),
        ("exact_lora = true", "", "no parameters named lora_A"),
        ("keep_optimizer = true", "def train(model, dataset, node): fit(model, dataset)", r"node\.state"),
    ],
)
def test_a_method_that_does_not_fit_the_task_is_refused_before_round_1(tmp_path, setting, code, words):
    config = project(tmp_path, f"nodes = 3\nrounds = 1\n[training]\n{setting}", DIGITS, code)
    with pytest.raises(BadInput, match=words):
        FederationDeployer(Task(Config.load(config)))


def test_holdout_and_dataset_agree_on_a_random_split(tmp_path):
    code = """
    def parts(): return torch.utils.data.random_split(share(0, 10), [100, 40])
    def dataset(node): splits.append(parts()[0].indices); return parts()[0]
    def holdout(node): splits.append(parts()[0].indices)
    splits = []
    """
    first, *later = Sites(tmp_path, "", DIGITS, code, nodes=1).train(2).task.module.splits
    assert later == [first, first]
