"""Converts between a torch model's state dict and master weights in numpy."""

from typing import Literal

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import nn

from fedledger.errors import BadInput
from fedledger.protocol.layout import FEATURE_VARIANCE, Array, Layout, Tensor, Weights, flat
from fedledger.training.task import Task

MAX_VALUES = 500_000_000


def starting_model(task: Task) -> nn.Module:
    """The task's model, with the weights of `start_from` if the config names a file."""
    model = task.model()
    path = task.config.start_from
    if path:
        try:
            load_model(model, path)
        except (OSError, SafetensorError, RuntimeError) as error:
            remedy = "save the weights of this task's model with safetensors.torch.save_model"
            raise BadInput(f"start_from: cannot load {path}: {' '.join(str(error).split())[:300]}; {remedy}") from None
    return model


def split(model: nn.Module) -> tuple[Layout, Weights, Weights]:
    """A model's layout, the weights that change, and those that are frozen."""
    state = tensors(model)
    frozen = {name for name, tensor in state.items() if is_frozen(tensor)}
    weights = {name: master(tensor) for name, tensor in state.items()}
    described = [
        Tensor(name=name, shape=array.shape, dtype=array.dtype.name, role=_role(name, state[name]))
        for name, array in weights.items()
        if name not in frozen
    ]
    layout = Layout(tensors=tuple(sorted(described, key=lambda tensor: tensor.role != "parameter")))
    if not layout.parameter_size:
        raise BadInput("task: the model has nothing to train; leave requires_grad on for some parameter")
    if layout.size > MAX_VALUES:
        raise BadInput(f"task: the model has {layout.size} values that change; freeze all but {MAX_VALUES}")
    changing = {tensor.name: weights[tensor.name] for tensor in layout.tensors}
    return layout, changing, {name: weights[name] for name in sorted(frozen)}


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The state dict, with tied tensors under their first name only."""
    distinct: dict[object, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise BadInput(f"task: {name} in the state dict is no dense tensor; keep it out of the state dict")
        if nn.parameter.is_lazy(tensor):
            raise BadInput(f"task: {name} is lazy and has no shape yet; run one batch through it in model()")
        identity = (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else name
        distinct.setdefault(identity, (name, tensor))
    return dict(distinct.values())


def is_frozen(tensor: torch.Tensor) -> bool:
    """Whether a tensor of the state dict is a parameter that is not trained."""
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def weights_of(model: nn.Module, copy: bool = True) -> Weights:
    """A model's master weights. Without `copy` they may be the model's own memory."""
    return {name: master(tensor, copy) for name, tensor in tensors(model).items()}


def master(tensor: torch.Tensor, copy: bool = True) -> Array:
    """A tensor's master copy, in which floats have at least 32 bits. Without `copy` it may share its memory."""
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    dtype = torch.float32 if narrow else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=copy, memory_format=torch.contiguous_format).numpy(force=True)


def load(model: nn.Module, weights: Weights) -> None:
    """Copies master weights into a model."""
    state = tensors(model)
    with torch.no_grad():
        for name, array in weights.items():
            if name not in state or state[name].shape != array.shape:
                raise BadInput(f"task: model() has no tensor {name} of the shape that this federation agreed on")
            state[name].copy_(torch.from_numpy(array))


def change(layout: Layout, before: Weights, after: Weights) -> Array:
    """`after` less `before`, as one vector."""
    vector = np.empty(layout.size, np.float32)
    for tensor, values, _ in layout.spans():
        old, new = flat(before[tensor.name]), flat(after[tensor.name])
        if tensor.discrete:
            old, new = old.astype(np.int64), new.astype(np.int64)
        with np.errstate(invalid="ignore", over="ignore"):
            np.subtract(new, old, out=vector[values])
        if tensor.role != "parameter":
            # A mask of infinities that stays as it is has not diverged.
            vector[values][(new == old) | ((new != new) & (old != old))] = 0
    return vector


def _role(name: str, tensor: torch.Tensor) -> Literal["parameter", "buffer", "variance"]:
    if isinstance(tensor, nn.Parameter):
        return "parameter"
    return "variance" if name.endswith(("running_var", FEATURE_VARIANCE)) else "buffer"
