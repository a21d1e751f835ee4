"""What trains in plain PyTorch trains here, or is refused before round 1 with the cause."""

import re
import runpy

import pytest
import torch
from torch.nn import functional

from fedledger.aggregator.deployment import FederationDeployer
from fedledger.config.schema import Config
from fedledger.errors import BadInput, TaskFault
from fedledger.protocol.layout import apply_delta
from fedledger.training import state_dict
from fedledger.training.evaluation import Evaluator
from fedledger.training.losses import DefaultLoss
from fedledger.training.model_cache import on_model
from fedledger.training.preflight import check_node
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

from support.projects import ROOT, project

SUITE = runpy.run_path(ROOT / "benchmarks/ordinary/tasks.py")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
QUICK = {name: case for name, case in SUITE["CASES"].items() if not case.slow}


def task_of(folder, code, settings=""):
    return Task(Config.load(project(folder, f"nodes = 3\nrounds = 3\n{settings}", SUITE["BASE"], code)))


@pytest.mark.parametrize("name", [name for name, case in QUICK.items() if not case.refusal])
def test_a_task_is_founded_and_learns_at_every_site(tmp_path, name):
    task = task_of(tmp_path, QUICK[name].code, QUICK[name].settings)
    FederationDeployer(task)
    check_node(task, 0, None)
    layout, weights, frozen = state_dict.split(task.model())
    trainer, evaluator = Trainer(task, layout, frozen), Evaluator(task, frozen)
    before = evaluator.metrics(weights)["loss"]
    for round in (1, 2, 3):
        updates = [trainer.turn(node, None, round, weights, None)[0] for node in range(3)]
        weights = apply_delta(layout, weights, sum(update.parameters(layout) for update in updates) / 3)
    assert evaluator.metrics(weights)["loss"] < before


@pytest.mark.parametrize("name", [name for name, case in QUICK.items() if case.refusal])
def test_a_task_is_refused_before_round_1(tmp_path, name):
    with pytest.raises(BadInput, match=re.escape(QUICK[name].refusal)):
        FederationDeployer(task_of(tmp_path, QUICK[name].code, QUICK[name].settings))


SCORES = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([0, 1, 2, 2, 1, 0])
FLAGS = (SCORES.roll(1, 0) > 0).float()


@pytest.mark.parametrize(
    ("outputs", "targets", "expected"),
    [
        (SCORES, CLASSES, functional.cross_entropy(SCORES, CLASSES)),
        (SCORES, CLASSES[:, None], functional.cross_entropy(SCORES, CLASSES)),
        (SCORES, CLASSES.float(), functional.cross_entropy(SCORES, CLASSES)),
        (SCORES.view(3, 2, 3), CLASSES.view(3, 2), functional.cross_entropy(SCORES, CLASSES)),
        (SCORES, FLAGS.softmax(1), functional.cross_entropy(SCORES, FLAGS.softmax(1))),
        (SCORES, FLAGS, functional.binary_cross_entropy_with_logits(SCORES, FLAGS)),
        (SCORES[:, :1], FLAGS[:, 0].long(), functional.binary_cross_entropy_with_logits(SCORES[:, 0], FLAGS[:, 0])),
        (SCORES[:, :1], SCORES[:, 1], functional.mse_loss(SCORES[:, 0], SCORES[:, 1])),
    ],
)
def test_the_default_loss_fits_the_targets(outputs, targets, expected):
    assert DefaultLoss()(outputs, targets) == pytest.approx(expected)


def test_the_default_loss_never_changes_between_batches():
    loss = DefaultLoss()
    loss(SCORES, torch.zeros(6, 3))
    with pytest.raises(BadInput, match="def loss"):
        loss(SCORES, SCORES)


def test_labels_in_a_column_give_the_same_metrics(tmp_path):
    flat, column = (task_of(tmp_path / name, code) for name, code in (("a", ""), ("b", "targets = labels[:, None]")))
    weights = state_dict.weights_of(flat.model())
    assert Evaluator(column, {}).metrics(weights) == Evaluator(flat, {}).metrics(weights)


def test_a_nan_target_settles_no_loss():
    loss = DefaultLoss()
    assert loss(SCORES, FLAGS * torch.nan).isnan()
    assert loss(SCORES, FLAGS) == functional.binary_cross_entropy_with_logits(SCORES, FLAGS)


def test_a_model_that_reads_strides_keeps_the_plain_order(tmp_path):
    code = """
    def model(): return nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1))
    def corner(model): return model(images[:2]).as_strided((4,), (1,)).tolist()
    """
    task = task_of(tmp_path, code)
    assert on_model(task, state_dict.weights_of(task.model()), task.module.corner) == task.module.corner(task.model())


def test_running_out_of_memory_is_not_tried_again_in_another_order(tmp_path):
    task, attempts = task_of(tmp_path, "def model(): return nn.Conv2d(2, 2, 3)"), []

    def work(model):
        attempts.append(model)
        torch.empty(2**58)

    with pytest.raises(RuntimeError, match="allocate"):
        on_model(task, {}, work)
    assert len(attempts) == 1


def test_only_an_odd_last_batch_may_fail(tmp_path):
    code = "targets[3 * 50] = 7\ndef wrap(inputs, targets): return iter(list(zip(inputs, targets)))"
    task = task_of(tmp_path, code)
    layout, weights, frozen = state_dict.split(task.model())
    with pytest.raises(TaskFault, match="out of bounds"):
        Trainer(task, layout, frozen).turn(0, None, 1, weights, None)
