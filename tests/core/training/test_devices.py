"""CUDA as its documentation describes it, with mocks in the place of a card."""

import pytest
import torch
from torch import nn

from fedledger.errors import BadInput
from fedledger.training import devices

CUDA, GIB = torch.device("cuda", 0), 2**30


@pytest.fixture
def cards(monkeypatch):
    def install(count, usable=True, device="", worker="0"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
        monkeypatch.setattr(torch.cuda, "set_device", lambda card: None)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        for name, value in {
            "FEDLEDGER_DEVICE": device,
            "FEDLEDGER_WORKER": worker,
            "CUBLAS_WORKSPACE_CONFIG": "",
        }.items():
            monkeypatch.setenv(name, value)

    return install


def test_a_card_that_torch_cannot_use_leaves_the_cpu(cards):
    cards(1, usable=False)
    assert devices.chosen_device().type == "cpu"
    cards(1, usable=False, device="cuda")
    with pytest.raises(BadInput, match=r"has no cuda; use one of: cpu$"):
        devices.chosen_device()


@pytest.mark.parametrize(("device", "card"), [("", 2), ("cuda", 2), ("cuda:1", 1)])
def test_workers_are_dealt_the_cards_unless_one_is_named(cards, device, card):
    cards(3, device=device, worker="5")
    assert devices.chosen_device() == torch.device("cuda", card)


@pytest.mark.parametrize(("free", "peak", "workers"), [(75, 4, 22), (10, 12, 2), (20, 4, 4)])
def test_workers_are_sized_to_the_free_memory(cards, monkeypatch, free, peak, workers):
    cards(2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: peak * GIB)
    assert devices.workers_that_fit() == workers


def test_cuda_is_asked_for_repeatable_bits_whatever_the_task_has_set(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with devices.repeatable(CUDA):
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.backends.cudnn.deterministic
        assert not torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cudnn.benchmark


def test_a_strict_caller_stays_strict_in_each_job():
    with devices.repeatable(CUDA, strict=True), devices.repeatable(CUDA):
        assert not torch.is_deterministic_algorithms_warn_only_enabled()


class CudnnLstm(nn.LSTM):
    """Refuses what cuDNN refuses, and stays on the CPU."""

    def forward(self, inputs):
        self.used_cudnn = torch.backends.cudnn.enabled
        outputs = super().forward(inputs)[0]
        if self.used_cudnn and not self.training and outputs.requires_grad:
            outputs.register_hook(self.refuse)
        return outputs

    def refuse(self, grad):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def to(self, device):
        return self


def test_a_recurrent_layer_has_gradients_in_eval_mode():
    layer, inputs = CudnnLstm(3, 4).eval(), torch.ones(5, 3)
    with pytest.raises(RuntimeError, match="training mode"):
        layer(inputs).sum().backward()
    devices.place_model(layer, CUDA)(inputs).sum().backward()
    assert layer.weight_ih_l0.grad.any()
    assert torch.backends.cudnn.enabled


def test_a_recurrent_layer_keeps_cudnn_for_training_and_inference():
    layer, inputs = devices.place_model(CudnnLstm(3, 4), CUDA), torch.ones(5, 3)
    layer.train()(inputs)
    assert layer.used_cudnn
    with torch.no_grad():
        layer.eval()(inputs)
    assert layer.used_cudnn
