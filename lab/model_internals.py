"""What attacks read from inside a model: its gradient as one vector, and its last layer's input."""

import torch
from torch import Tensor, nn

from fedledger.protocol.layout import Layout
from fedledger.training.task import Task


def trained_parameters(layout: Layout, model: nn.Module) -> list[nn.Parameter]:
    """Returns the parameters that train, in the order of an update."""
    return [model.get_parameter(tensor.name) for tensor in layout.tensors if tensor.role == "parameter"]


def gradient(layout: Layout, model: nn.Module, loss: Tensor, differentiable: bool = False) -> Tensor:
    """Returns the loss's gradient in the parameters that train, on the CPU."""
    parameters = trained_parameters(layout, model)
    grads = torch.autograd.grad(loss, parameters, create_graph=differentiable, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads]).cpu()


def logits(task: Task, model: nn.Module, inputs: Tensor) -> Tensor:
    """Returns a model's class scores, on the CPU."""
    batch = task.to_device((inputs, torch.zeros(len(inputs), dtype=torch.long)))
    scores: Tensor = task.forward(model, batch)[0].float().cpu()
    return scores


def features(task: Task, model: nn.Module, inputs: Tensor) -> Tensor:
    """Returns what the model's last layer is given, a row for each input, on the CPU."""
    seen: list[Tensor] = []
    last = [module for module in model.modules() if list(module.parameters(recurse=False))][-1]
    with last.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        scores = logits(task, model, inputs)
    return (seen[-1] if seen else scores).reshape(len(inputs), -1).float().cpu()
