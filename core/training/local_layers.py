"""Layers that stay at each site: normalisation in FedBN (Li 2021), or the head in FedPer (Arivazhagan 2019).

Their tensors are in no update. The federation stores only their starting values, among the frozen tensors.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from fedledger.errors import BadInput
from fedledger.protocol.layout import FEATURE_MEAN, FEATURE_VARIANCE, Layout, Weights
from fedledger.training import state_dict
from fedledger.training.task import Task

_KEY = "training.local_layers"
_LISTED = 12


def local_names(patterns: Sequence[str], model: nn.Module) -> list[str]:
    """Lists the tensors that training changes and that one of the patterns keeps at the site.

    A pattern, in which `*` stands for any text, names a tensor, a module, or a module's class or base class.
    """
    if not patterns:
        return []
    changing = {
        name: tensor
        for name, tensor in state_dict.tensors(model).items()
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    }
    local: set[str] = set()
    for pattern in patterns:
        # By identity, since a tied tensor has several names.
        matched = _matched(pattern, model)
        names = {name for name, tensor in changing.items() if id(tensor) in matched}
        if not names:
            raise BadInput(f"{_KEY}: {pattern!r} names no layer that trains; the model has {_layers_of(model)}")
        local |= names
    return [name for name in changing if name in local]


def split_model(task: Task, model: nn.Module) -> tuple[Layout, Weights, Weights]:
    """Returns a model's layout, the weights that travel, and those that do not: frozen ones and local layers."""
    layout, weights, frozen = state_dict.split(model)
    local = set(local_names(task.terms.training.local_layers, model))
    if not local:
        return layout, weights, frozen
    if any(name.rpartition(".")[2] in (FEATURE_MEAN, FEATURE_VARIANCE) for name in local):
        raise BadInput(f"{_KEY}: the federation fills {FEATURE_MEAN} and {FEATURE_VARIANCE}; leave them out")
    shared = Layout(tensors=tuple(tensor for tensor in layout.tensors if tensor.name not in local))
    if not shared.parameter_size:
        raise BadInput(f"{_KEY}: it names every parameter, so nothing would be shared; name fewer layers")
    staying = frozen | {name: weights[name] for name in local}
    return shared, {tensor.name: weights[tensor.name] for tensor in shared.tensors}, dict(sorted(staying.items()))


def local_layer_notices(task: Task) -> Iterator[str]:
    """Yields what the owner should hear before round 1 about a shared model that cannot be measured."""
    if task.shares_whole_model:
        return
    if task.has("validation_dataset"):
        yield (
            f"{_KEY}: the shared model lacks these layers, so no screen measures it on validation_dataset(). Wrong "
            "labels and backdoors will not be found"
        )
    if task.has("test_dataset"):
        yield f"{_KEY}: the shared model has no test metrics; `fedledger gain` measures each site's model on holdout()"


def _matched(pattern: str, model: nn.Module) -> set[int]:
    """The ids of the tensors that a pattern names."""
    matched = {id(tensor) for name, tensor in model.state_dict(keep_vars=True).items() if fnmatchcase(name, pattern)}
    for name, module in model.named_modules(remove_duplicate=False):
        labels = [name, *(kind.__name__ for kind in type(module).__mro__)]
        if any(fnmatchcase(label, pattern) for label in labels):
            matched |= {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return matched


def _layers_of(model: nn.Module) -> str:
    layers = [
        f"{name or 'itself'} ({type(module).__name__})"
        for name, module in model.named_modules()
        if [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    ]
    more = f" and {len(layers) - _LISTED} more" if len(layers) > _LISTED else ""
    return ", ".join(layers[:_LISTED]) + more
