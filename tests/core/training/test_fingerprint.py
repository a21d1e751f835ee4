"""The agreed validation set is recognised after rounding on another processor, and no other set is."""

import hashlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import TensorDataset

from fedledger.auditor import verify
from fedledger.config.schema import Config
from fedledger.errors import Failure
from fedledger.training.fingerprint import is_agreed_validation, validation_fingerprint
from fedledger.training.task import Task

from support.projects import LINEAR, project, run_here

RANDOM = torch.Generator().manual_seed(0)
# Columns of very different sizes, one of them missing in places.
INPUTS = torch.randn(300, 500, generator=RANDOM) * torch.logspace(-1, 6, 500)
INPUTS[::7, 3] = torch.nan
LABELS = torch.arange(300) % 2


@pytest.fixture
def task(tmp_path):
    return Task(Config.load(project(tmp_path, "nodes = 2\nrounds = 1", LINEAR)))


def giving(task, inputs, labels=LABELS):
    task.module.validation_dataset = lambda: TensorDataset(inputs, labels)
    return task


def agreement_on(task):
    fingerprint = validation_fingerprint(task)
    return SimpleNamespace(validation=fingerprint.hash, validation_grid=fingerprint.grid)


def edited(row, column, value):
    inputs = INPUTS.clone()
    inputs[row, column] = value
    return inputs


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_every_value_may_differ_in_its_last_bits(task, unit):
    agreement = agreement_on(giving(task, unit * INPUTS))
    for _ in range(5):
        rounding = 1 + 2**-23 * torch.randint(-16, 17, INPUTS.shape, generator=RANDOM)
        assert is_agreed_validation(giving(task, unit * INPUTS * rounding), agreement)
    assert not is_agreed_validation(giving(task, unit * INPUTS.flip(0)), agreement)


def test_a_sum_in_another_order_passes(task):
    def standardised(rows):
        return (INPUTS[:, 4:] - rows.cumsum(0)[-1] / len(rows)) / rows.std(0)

    first, second = standardised(INPUTS[:, 4:]), standardised(INPUTS[:, 4:].flip(0)).double().mul(1 + 1e-7).float()
    assert not torch.equal(first, second)
    agreement = agreement_on(giving(task, first))
    assert is_agreed_validation(giving(task, second), agreement)


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [
        pytest.param(edited(200, 0, INPUTS[200, 0] + 0.02), LABELS, id="one small value"),
        pytest.param(edited(200, 499, INPUTS[200, 499] * 1.01), LABELS, id="one large value"),
        pytest.param(edited(0, 3, 0), LABELS, id="a missing value filled"),
        pytest.param(INPUTS * 1.001, LABELS, id="another scale"),
        pytest.param(INPUTS, torch.cat([LABELS[:-1], 1 - LABELS[-1:]]), id="one label"),
        pytest.param(INPUTS[:-1], LABELS[:-1], id="one example fewer"),
        pytest.param(INPUTS.repeat(2, 1), LABELS.repeat(2), id="more examples"),
    ],
)
def test_another_set_is_refused(task, inputs, labels):
    agreement = agreement_on(giving(task, INPUTS))
    assert not is_agreed_validation(giving(task, inputs, labels), agreement)


def test_an_agreement_without_a_grid_holds_a_hash_of_every_bit(task):
    inputs, labels = INPUTS[1:6, :4].contiguous(), LABELS[:5]
    encoded = b"float32(5, 4)" + inputs.numpy().tobytes() + b"int64(5,)" + labels.numpy().tobytes()
    agreement = SimpleNamespace(validation="0x" + hashlib.sha256(encoded).hexdigest(), validation_grid=None)
    assert is_agreed_validation(giving(task, inputs, labels), agreement)
    assert not is_agreed_validation(giving(task, inputs.nextafter(inputs + 1), labels), agreement)


def test_a_task_without_a_set_matches_only_an_agreement_without_one(task):
    agreement = agreement_on(task)
    assert is_agreed_validation(task, agreement)
    assert not is_agreed_validation(giving(task, INPUTS), agreement)


def test_a_run_verifies_where_the_set_is_computed_with_other_rounding(tmp_path, monkeypatch):
    computed = """
    import os

    def validation_dataset():
        inputs = torch.randn(100, 4)
        return torch.utils.data.TensorDataset(inputs * float(os.environ["FACTOR"]), (inputs[:, 0] > 0).long())
    """
    config = project(tmp_path, "nodes = 3\nrounds = 2", LINEAR, computed)
    monkeypatch.setenv("FACTOR", "1")
    run = run_here(config)
    monkeypatch.setenv("FACTOR", "1.0000003")
    assert verify(run.folder, config=config).verified
    monkeypatch.setenv("FACTOR", "1.1")
    with pytest.raises(Failure, match="not the agreed one"):
        verify(run.folder, config=config)
