"""The CPU's kernel and the device's path give the same update. Here the device's path runs on the CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedledger.config.schema import Config
from fedledger.protocol.layout import apply_delta
from fedledger.protocol.update import MAX_VALUE, MIN_EXPONENT, Diverged
from fedledger.training import devices, state_dict
from fedledger.training.resident_weights import ResidentWeights
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer
from fedledger.training.weight_change import Baseline

from support.projects import DIGITS, project


@pytest.fixture(params=["kernel", "device"])
def path(request, monkeypatch):
    monkeypatch.setattr(devices, "keeps_weights", lambda device: request.param == "device")


def awkward_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(7, 11, 3), nn.BatchNorm2d(11), nn.Linear(40, 30).half(), nn.Linear(3, 3).double())
    model.append(nn.Linear(2, 2, dtype=torch.complex64)).append(nn.Linear(4, 4).requires_grad_(False))
    model[0].to(memory_format=torch.channels_last)
    model.gain, model.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(0))
    model.register_buffer("mask", torch.tensor([0, -torch.inf, torch.nan]))
    model.register_buffer("flags", torch.tensor([False, True]))
    return model


def started(model):
    layout, weights, frozen = state_dict.split(model)
    return layout, weights, Baseline(layout, model, weights | frozen)


def defined_quantisation(layout, change):
    peaks = np.maximum.reduceat(np.abs(change), layout.starts[:-1])
    exponents = np.where(peaks > 0, np.maximum(np.frexp(peaks)[1] - 15, MIN_EXPONENT), MIN_EXPONENT)
    return np.rint(np.ldexp(change.astype(np.float64), -layout.spread(exponents))).clip(
        -MAX_VALUE, MAX_VALUE
    ), exponents


@pytest.mark.parametrize("size", [0, 1e-40, 1e-28, 1e-4, 1, 1e4])
def test_any_state_dict_gives_the_defined_update(path, size):
    model = awkward_model()
    layout, weights, baseline = started(model)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * size * torch.randn_like(parameter)
    model[1].running_var += size
    model[1].num_batches_tracked += 2**40 + 1
    model.flags.logical_not_()
    change = state_dict.change(layout, weights, state_dict.weights_of(model))
    values, exponents = defined_quantisation(layout, change)
    update = baseline.update()
    assert update.values.tolist() == values.tolist()
    assert update.exponents.tolist() == exponents.tolist()
    assert baseline.change().tobytes() == change.tobytes()


@given(st.lists(st.floats(-(2.0**78), 2.0**78, width=32) | st.sampled_from([32767.5, 0.5, 1.5, -2.5]), min_size=1))
def test_ties_extremes_and_subnormals_round_alike_on_both_paths(changes):
    for on_device in (False, True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "keeps_weights", lambda device, on_device=on_device: on_device)
            model = nn.ParameterList([torch.zeros(len(changes))])
            layout, _, baseline = started(model)
        model[0].data += torch.tensor(changes)
        values, exponents = defined_quantisation(layout, np.float32(changes))
        assert baseline.update().values.tolist() == values.tolist()
        assert baseline.update().exponents.tolist() == exponents.tolist()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 2.0**80])
def test_a_change_that_cannot_be_encoded_has_diverged(path, value):
    model = awkward_model()
    _, _, baseline = started(model)
    model[0].weight.data[3, 2, 1, 0] = value
    with pytest.raises(Diverged):
        baseline.update()


def test_a_frozen_tensor_has_changed_only_if_its_bits_have(path):
    model = awkward_model()
    _, _, baseline = started(model)
    model[5].weight.mul_(1)
    assert not baseline.has_changed(["5.weight", "5.bias"])
    model[5].bias.data[1] += 1e-6
    assert baseline.has_changed(["5.weight", "5.bias"])


def test_only_a_parameter_that_changes_shows_that_training_has_moved(path):
    model = awkward_model()
    _, _, baseline = started(model)
    model[1].running_var += 1
    assert not baseline.has_moved()
    model[2].bias.data[0] += 1
    assert baseline.has_moved()


def test_resident_weights_cross_to_the_device_only_when_they_must(monkeypatch):
    model, sent, load = awkward_model(), [], state_dict.load
    monkeypatch.setattr(state_dict, "load", lambda model, weights: (sent.append({*weights}), load(model, weights)))
    weights, resident = state_dict.weights_of(model), ResidentWeights(model)
    resident.load(weights)
    for changed, expected in [(model[0].weight, set()), (model[5].bias, {"5.bias"})]:
        changed.data += 1
        resident.load(weights)
        assert sent[-1] == expected
        np.testing.assert_equal(state_dict.weights_of(model), weights)
    resident.load(weights | {"gain": np.array(3, np.float32)})
    assert sent[-1] == {"gain"}
    assert model.gain == 3


FROZEN_STEM = """
def model():
    stem = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3).requires_grad_(False))
    return nn.Sequential(stem, nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 10))
"""


def test_whole_turns_give_the_same_updates_on_both_paths(tmp_path, monkeypatch):
    task = Task(Config.load(project(tmp_path, "nodes = 20\nrounds = 2", DIGITS, FROZEN_STEM)))
    layout, first, frozen = state_dict.split(task.model())
    second = apply_delta(layout, first, np.full(layout.size, 0.01))
    found = {}
    for on_device in (False, True):
        monkeypatch.setattr(devices, "keeps_weights", lambda device, on_device=on_device: on_device)
        trainer = Trainer(task, layout, frozen)
        updates = [trainer.train(node, None, 1, weights) for weights in (first, second) for node in (0, 1)]
        found[on_device] = [update.values.tobytes() + update.exponents.tobytes() for update in updates]
    assert found[True] == found[False]
