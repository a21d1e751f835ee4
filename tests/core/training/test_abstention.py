"""Why a node gives no update: in its turn, and in the check before it stakes."""

import pickle

import pytest

from fedledger.config.schema import Config
from fedledger.errors import Failure
from fedledger.protocol.abstention import Abstention, Cause, cause_of
from fedledger.training import state_dict
from fedledger.training.preflight import check_node
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

from support.projects import project

TABLE = """
import copy
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

inputs = torch.randn(100, 4)
labels = (inputs[:, 0] > 0).long()
steps = []

def model():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))

def dataset(node):
    return TensorDataset(inputs, labels)

def fit(model, dataset, size=10, step=True, weight=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch, targets in DataLoader(dataset, size, drop_last=True):
        optimizer.zero_grad()
        (weight * nn.functional.cross_entropy(model(batch), targets)).backward()
        steps.append(1)
        if step:
            optimizer.step()
"""
OWN_LOOP = "def train(model, dataset, node): fit(model, dataset)\n"
NAN = 'inputs[77, 2] = float("nan")\n'
MASKS_NAN = "def forward(model, batch): return model(batch[0].nan_to_num()), batch[1]\n"
CHECKS_ITS_INPUT = "def loss(scores, _): return torch.distributions.Categorical(logits=scores).entropy().mean()"
REGRESSES = "labels = inputs[:, :2] + 2\n"
BAD_RECORD = """
class Files(TensorDataset):
    def __getitem__(self, row):
        if row == 77:
            raise OSError("truncated file")
        return super().__getitem__(row)

def dataset(node): return Files(inputs, labels)
"""
EMPTY_STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(())

def dataset(node): return Stream()
"""
LOCAL = '[privacy]\nmode = "local"\nepsilon = 8.0'
FAULTS = {
    "no file": ("def dataset(node): open('absent.csv')", Cause.UNREADABLE_DATA, "absent.csv"),
    "a bad record": (BAD_RECORD, Cause.UNREADABLE_DATA, "truncated file"),
    "no rows": ("def dataset(node): return []", Cause.NO_DATA, "no data"),
    "an empty stream": (EMPTY_STREAM, Cause.NO_DATA, "no example"),
    "a NaN": (NAN, Cause.NON_FINITE_DATA, "examples 64 to 95"),
    "an infinity": ('inputs[3, 2] = float("inf")', Cause.NON_FINITE_DATA, "examples 0 to 31"),
    "a NaN in its own loop": (NAN + OWN_LOOP, Cause.NON_FINITE_DATA, "NaN"),
    "a NaN on which the loss raises": (NAN + CHECKS_ITS_INPUT, Cause.NON_FINITE_DATA, "NaN"),
    "a NaN target": (REGRESSES + 'labels[5] = float("nan")', Cause.NON_FINITE_DATA, "examples 0 to 31"),
    "a bug beside a NaN": (NAN + "def loss(outputs, targets): raise ValueError('mine')", Cause.TASK_RAISED, "mine"),
    "no full batch": ("def train(model, dataset, node): fit(model, dataset, 128)", Cause.NO_BATCH, "is 100"),
    "a copy": ("def train(model, dataset, node): fit(copy.deepcopy(model), dataset)", Cause.NO_CHANGE, "in place"),
    "no step": ("def train(model, dataset, node): fit(model, dataset, step=False)", Cause.NO_CHANGE, "step"),
    "huge inputs": ("inputs *= 1e30", Cause.DIVERGED, "units"),
    "huge inputs beside a masked NaN": (NAN + MASKS_NAN + "inputs *= 1e30", Cause.DIVERGED, "learning rate"),
    "a bug": ("def loss(outputs, targets): return 1 / 0", Cause.TASK_RAISED, "ZeroDivisionError"),
    "no memory": ("def loss(outputs, targets): return torch.empty(2**58)", Cause.OUT_OF_MEMORY, "memory"),
}


def task_of(folder, code, settings=""):
    return Task(Config.load(project(folder, f"nodes = 2\nrounds = 1\n{settings}", TABLE, code)))


def turn(task):
    layout, weights, frozen = state_dict.split(task.model())
    return Trainer(task, layout, frozen).turn(0, None, 1, weights, None)[0]


@pytest.mark.parametrize("attempt", [turn, lambda task: check_node(task, 0, None)], ids=["turn", "check"])
@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_has_its_own_cause(tmp_path, name, attempt):
    code, cause, words = FAULTS[name]
    with pytest.raises(Failure, match=words) as raised:
        attempt(task_of(tmp_path, code))
    assert cause_of(raised.value) is cause


def test_a_node_with_zero_gradients_abstains_but_may_join(tmp_path):
    task = task_of(tmp_path, "def train(model, dataset, node): fit(model, dataset, weight=0)")
    check_node(task, 0, None)
    with pytest.raises(Abstention) as raised:
        turn(task)
    assert raised.value.cause is Cause.ZERO_GRADIENT


@pytest.mark.parametrize(("code", "settings"), [(NAN + MASKS_NAN, ""), (NAN, LOCAL)], ids=["masked", "private"])
def test_a_harmless_nan_stops_nothing(tmp_path, code, settings):
    task = task_of(tmp_path, code, settings)
    check_node(task, 0, None)
    assert turn(task).values.any()


COUNTS = "def loss(outputs, targets): return steps.append(1) or nn.functional.cross_entropy(outputs, targets)"


@pytest.mark.parametrize("code", [OWN_LOOP, COUNTS], ids=["own loop", "default loop"])
def test_the_check_takes_one_step(tmp_path, code):
    task = task_of(tmp_path, code)
    check_node(task, 0, None)
    assert task.module.steps == [1]


def test_a_trained_copy_may_be_loaded_back(tmp_path):
    code = """
    def train(model, dataset, node):
        fit(own := copy.deepcopy(model), dataset)
        model.load_state_dict(own.state_dict())
    """
    task = task_of(tmp_path, code)
    check_node(task, 0, None)
    assert turn(task).values.any()


@pytest.mark.parametrize("cause", Cause)
def test_an_abstention_says_its_sentence_and_remedy_in_another_process_too(cause):
    abstention = pickle.loads(pickle.dumps(Abstention(cause)))
    assert str(abstention) == f"{cause.sentence}; {cause.remedy}"
