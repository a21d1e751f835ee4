"""Checkpoints inside a turn. Rounding grows with the steps, so other hardware can replay only a few at a time."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from fedledger.protocol.layout import Weights
from fedledger.site_audit.audit_folder import salted_hash
from fedledger.training import state_dict


@contextmanager
def every_few_steps(model: nn.Module, steps: int, visit: Callable[[int], None]) -> Iterator[None]:
    """Calls `visit` with a number from 0, each time that training has run the model another `steps` times.

    It counts forward passes, since a task's own loop need not use one of torch's optimisers.
    """
    passes = 0

    def before_forward(module: nn.Module, _: object) -> None:
        nonlocal passes
        # A copy of the model inherits this hook.
        if module is not model or not torch.is_grad_enabled():
            return
        if passes and passes % steps == 0:
            visit(passes // steps - 1)
        passes += 1

    with model.register_forward_pre_hook(before_forward):
        yield


def changing_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's trained parameters, and its buffers of floats."""
    return {
        name: tensor
        for name, tensor in state_dict.tensors(model).items()
        if tensor.is_floating_point() and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
    }


def checkpoint_of(model: nn.Module) -> Weights:
    """A copy of the model's changing tensors."""
    return {name: state_dict.master(tensor) for name, tensor in changing_tensors(model).items()}


def commit_checkpoints(salt: bytes, files: list[Path]) -> str:
    """The salted hash of a turn's checkpoints."""
    return salted_hash(salt, "checkpoints", b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files))
