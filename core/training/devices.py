"""Where a process trains, and what CUDA needs to be told.

Commands pass `--device` on through the environment, which workers inherit.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import nn

from fedledger.errors import BadInput

# What a process holds on a card outside torch's allocator: its CUDA context and its kernels.
_CONTEXT_BYTES = 2**30
# One node's turn may need more than another's.
_SPARE_SHARE = 0.25
# The aggregator and the auditor run the model on the card too.
_OTHER_PROCESSES = 2
_CUDNN: Any = torch.backends.cudnn
_cudnn_was_enabled: list[bool] = []


def chosen_device() -> torch.device:
    """The device that `--device` names, or the best one. Plain `cuda` deals the cards out among a run's workers."""
    kind, cards = _chosen()
    if kind != "cuda":
        return torch.device(kind)
    # cuBLAS reads this as it starts, and without it may give other bits from one call to the next.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    card = cards[int(os.environ.get("FEDLEDGER_WORKER", "0")) % len(cards)]
    torch.cuda.set_device(card)
    return torch.device("cuda", card)


def card_count() -> int:
    """How many CUDA cards the chosen device stands for. Asking takes no memory on any."""
    return len(_chosen()[1])


def workers_that_fit() -> int:
    """How many workers like this one the chosen cards hold, by the most memory that it has needed so far."""
    free, _ = torch.cuda.mem_get_info()
    needed = torch.cuda.max_memory_reserved() * (1 + _SPARE_SHARE) + _CONTEXT_BYTES
    return card_count() * (1 + max(0, int(free // needed) - _OTHER_PROCESSES))


def keeps_weights(device: torch.device) -> bool:
    """Whether weights stay on this device between turns, and updates are quantised there."""
    return device.type == "cuda"


def place_model(model: nn.Module, device: torch.device) -> nn.Module:
    """Moves a model to a device.

    cuDNN refuses a recurrent layer's backward pass in eval mode, so on CUDA such a pass is made without cuDNN.
    """
    if device.type == "cuda":
        for module in model.modules():
            if isinstance(module, nn.RNNBase) and _avoid_cudnn not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_avoid_cudnn, prepend=True)
                module.register_forward_hook(_restore_cudnn, always_call=True)
    return model.to(device)


@contextmanager
def repeatable(device: torch.device, strict: bool = False) -> Iterator[None]:
    """Asks CUDA for the same bits on every run, which the CPU gives unasked. The caller's settings come back after.

    An operation with no deterministic kernel gives a warning, or under `strict` an error.
    """
    with ExitStack() as restore:
        if device.type == "cuda":
            enabled = torch.are_deterministic_algorithms_enabled()
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            restore.callback(torch.use_deterministic_algorithms, enabled, warn_only=warn_only)
            already_strict = enabled and not warn_only
            torch.use_deterministic_algorithms(True, warn_only=not (strict or already_strict))
            settings = [
                (_CUDNN, "benchmark", False),
                (_CUDNN, "deterministic", True),
                (torch.utils.deterministic, "fill_uninitialized_memory", False),
            ]
            for owner, name, value in settings:
                restore.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


def _chosen() -> tuple[str, list[int]]:
    """The kind of the chosen device, and the CUDA cards that it stands for."""
    # The driver may list a card that this build of torch cannot use.
    cards = list(range(torch.cuda.device_count())) if torch.cuda.is_available() else []
    counts = {"cuda": len(cards), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    name = os.environ.get("FEDLEDGER_DEVICE", "").strip().lower() or present[0]
    kind, _, index = name.partition(":")
    if kind not in present or (index and not (index.isdecimal() and int(index) < counts[kind])):
        choices = [*present, *(f"cuda:{card}" for card in cards)]
        raise BadInput(f"--device: this machine has no {name}; use one of: {', '.join(choices)}")
    if kind != "cuda":
        return kind, []
    return kind, [int(index)] if index else cards


def _avoid_cudnn(layer: nn.Module, inputs: object) -> None:
    _cudnn_was_enabled.append(_CUDNN.enabled)
    if not layer.training and torch.is_grad_enabled():
        _CUDNN.enabled = False


def _restore_cudnn(layer: nn.Module, inputs: object, outputs: object) -> None:
    _CUDNN.enabled = _cudnn_was_enabled.pop()
