"""A model is kept between jobs only if no job can tell."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fedledger.errors import TaskFault
from fedledger.protocol.update import Diverged
from fedledger.training.model_cache import ModelCache


def cache_of(model):
    return ModelCache(SimpleNamespace(model=model, device=torch.device("cpu"), reads_memory_order=False))


def elaborate_model():
    model, calls = nn.Sequential(nn.Conv2d(2, 2, 3), nn.LSTM(2, 2), nn.GroupNorm(1, 2)), []
    model.settings = SimpleSettings()
    model.make_norm, model.count_call = lambda width: nn.GroupNorm(1, width), lambda: calls.append(1)
    model.register_buffer("table", torch.ones(3), persistent=False)
    return model


class SimpleSettings:
    def __init__(self):
        self.scales = {"default": [2.0]}


def train(model):
    model.eval()[1](torch.ones(3, 2))[0].sum().backward()
    for parameter in model.parameters():
        parameter.data += 1
    return model


def test_a_model_with_functions_settings_and_recurrent_layers_is_kept():
    cache = cache_of(elaborate_model)
    assert cache.run({}, train) is cache.run({}, train)
    assert cache.run({}, lambda model: model.training)
    assert cache.run({}, lambda model: model[1].weight_ih_l0.grad) is None


SIDE_EFFECTS = {
    "nested setting": lambda model: model.settings.scales["default"].append(1),
    "closure": lambda model: model.count_call(),
    "unsaved buffer": lambda model: model.table.data.add_(1),
    "new attribute": lambda model: setattr(model[0], "step", 1),
    "hook": lambda model: model[0].register_forward_hook(lambda *_: None),
    "tensor hook": lambda model: model[0].weight.register_hook(lambda grad: grad),
    "freezing": lambda model: model[0].requires_grad_(False),
    "new layer": lambda model: model.__setitem__(2, nn.GroupNorm(1, 2)),
}


@pytest.mark.parametrize("name", SIDE_EFFECTS)
def test_a_model_is_built_again_after_a_side_effect(name):
    cache = cache_of(elaborate_model)
    changed = cache.run({}, lambda model: (SIDE_EFFECTS[name](model), model)[1])
    assert cache.run({}, train) is not changed


@pytest.mark.parametrize("make", [random.Random, torch.Generator, lambda: iter([1])])
def test_a_model_with_state_that_cannot_be_read_is_never_kept(make):
    def model():
        built = elaborate_model()
        built.source = make()
        return built

    cache = cache_of(model)
    assert cache.run({}, train) is not cache.run({}, train)


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (RuntimeError("view size is not compatible with input tensor's size and stride"), 2),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), 1),
        (torch.AcceleratorError("an illegal memory access was encountered"), 1),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), 1),
        (Diverged(), 1),
    ],
)
def test_a_job_starts_again_only_if_the_memory_order_may_be_the_cause(error, attempts):
    models = []

    def work(model):
        models.append(model)
        raise TaskFault("train() failed") from error

    with pytest.raises(TaskFault):
        cache_of(elaborate_model).run({}, work)
    assert len(models) == attempts
