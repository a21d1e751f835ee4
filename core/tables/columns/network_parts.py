"""The PyTorch modules of one site in a split network: its bottom network and, at the label holder, the top one."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedledger.config.schema import Terms
from fedledger.errors import BadInput
from fedledger.protocol.layout import Array, Weights
from fedledger.tables.columns.holdings import OwnColumns
from fedledger.tables.linear.design import DesignMatrix
from fedledger.tables.reading.table import Table
from fedledger.training.randomness import seed_for
from fedledger.user_code.loading import load_module, users_code

_HIDDEN = 64
_EMBEDDING = 16


def default_bottom(site: str, inputs: int) -> nn.Module:
    """Maps a site's encoded columns to its embedding."""
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _EMBEDDING))


def default_top(inputs: int, outputs: int) -> nn.Module:
    """Maps all sites' embeddings, side by side, to the margins."""
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))


class NetworkParts:
    """Builds modules from the task's `bottom` and `top`, or from the defaults. The seed fixes their first weights."""

    def __init__(self, terms: Terms, task: Path | None) -> None:
        self._terms = terms
        self._task = task

    def bottom(self, site: int, own: OwnColumns) -> nn.Module:
        """Returns a site's new bottom network. A label holder without other columns has an empty embedding."""
        inputs = sum(feature.width for feature in own.encoding)
        return self._built("bottom", default_bottom, self._terms.site_name(site), inputs) if inputs else nn.Identity()

    def top(self, inputs: int, outputs: int) -> nn.Module:
        """Returns the label holder's new top network."""
        return self._built("top", default_top, inputs, outputs)

    def require_sound(self) -> None:
        """Builds and runs both networks on two rows, so that a fault in the task shows before it is agreed on."""
        if self._task and not any(hasattr(self._module, name) for name in ("bottom", "top")):
            raise BadInput(
                f"task: {self._task} has neither `def bottom(site, inputs):` nor `def top(inputs, outputs):`"
            )
        for site in self._terms.sites:
            forward(self._built("bottom", default_bottom, site.name, _EMBEDDING), torch.zeros(2, _EMBEDDING))
        if forward(self.top(_EMBEDDING, 3), torch.zeros(2, _EMBEDDING)).shape[1] != 3:
            raise BadInput("task: the network of top(inputs, outputs) must give `outputs` numbers for each row")

    @cached_property
    def _module(self) -> Any:
        return load_module(self._task) if self._task else None

    def _built(self, name: str, default: Callable[..., nn.Module], *arguments: object) -> nn.Module:
        build = getattr(self._module, name, default)
        torch.manual_seed(seed_for(self._terms.seed, name, *arguments))
        with users_code(f"{name}()"):
            module = build(*arguments)
        if not isinstance(module, nn.Module):
            raise BadInput(f"task: {name}() returned {type(module).__name__}; return a torch.nn.Module")
        return module


def inputs_of(own: OwnColumns, table: Table) -> torch.Tensor:
    """Returns a table's standardised numbers and category indicators."""
    return torch.tensor(DesignMatrix.of(own.encoding, table.features, table.rows).dense()[:, 1:], dtype=torch.float32)


def forward(module: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Runs a network, which must give a row of finite numbers for each row."""
    with users_code("the split network"):
        outputs = module(inputs)
    if not isinstance(outputs, torch.Tensor) or outputs.ndim != 2 or len(outputs) != len(inputs):
        raise BadInput("task: a split network's parts must each give a matrix, with a row for each row of the input")
    if not outputs.isfinite().all():
        raise BadInput("network.learning_rate: training has diverged; lower it in a new run")
    return outputs


def evaluated(module: nn.Module, inputs: torch.Tensor) -> Array:
    """Returns a network's outputs for each unit and row, without dropout or gradients."""
    module.eval()
    with torch.no_grad():
        return np.ascontiguousarray(forward(module, inputs).numpy().T, np.float64)


def weights_of(module: nn.Module, prefix: str) -> Weights:
    """Returns a network's state as named arrays."""
    return {prefix + name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}


def restored(module: nn.Module, weights: Weights, prefix: str) -> nn.Module:
    """Loads what `weights_of` gave, if there is anything."""
    if weights:
        module.load_state_dict({name: torch.tensor(weights[prefix + name]) for name in module.state_dict()})
    return module
