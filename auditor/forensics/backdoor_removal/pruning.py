"""Federated pruning, with extreme weights taken out."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.auditor.forensics.backdoor_removal.remover import BackdoorRemover, tuned
from fedledger.errors import BadInput
from fedledger.protocol.layout import Array, Layout, Weights
from fedledger.training.validation import Validation


class Pruning(BackdoorRemover):
    """Prunes the channels that the sites' data leave idle, then zeroes extreme weights (after Wu 2020)."""

    loss: float = Field(default=0.02, ge=0, le=1, description="use the validation accuracy that each step may cost")
    rounds: int = Field(default=5, ge=0, le=100, description="use the rounds of tuning after pruning, up to 100")

    def mend(self, validation: Validation, layout: Layout, weights: Weights, sites: list[Any]) -> tuple[Weights, str]:
        """Prunes the last convolution as far as accuracy allows, tunes the model, and zeroes extreme weights."""
        model, kinds = validation.load_weights(weights), nn.Conv1d | nn.Conv2d | nn.Conv3d
        convolutions = [name for name, module in model.named_modules() if isinstance(module, kinds)]
        layers = [name for name in convolutions if f"{name}.weight" in weights]
        if not layers or not validation.classes:
            raise BadInput("pruning needs a classifier that trains a convolution layer; use reverse, or audit repair")
        names = [name for name in (f"{layers[-1]}.weight", f"{layers[-1]}.bias") if name in weights]
        ranks = sum(_activity(validation, model, layers[-1], site).argsort().argsort() for site in sites)
        order = np.argsort(ranks, kind="stable")

        def pruned(start: Weights, count: int) -> Weights:
            kept = ~np.isin(range(len(order)), order[:count])
            return start | {name: (start[name].T * kept).T for name in names}

        def trimmed(start: Weights, deviations: float) -> Weights:
            own = start[names[0]]
            live = own[own != 0] if own.any() else own
            return start | {names[0]: own * (np.abs(own - live.mean()) <= deviations * live.std())}

        count = self._furthest(validation, weights, pruned, range(1, len(order))) or 0
        weights = pruned(weights, count)
        for round in range(self.rounds):
            weights = pruned(tuned(validation, layout, weights, sites, round * len(sites)), count)
        summary = f"pruned {count} of {len(order)} channels of layer {layers[-1]}"
        deviations = self._furthest(validation, weights, trimmed, np.arange(5, 0.9, -0.25))
        if deviations is None:
            return weights, summary
        return trimmed(weights, deviations), f"{summary}, and zeroed its weights past {deviations:g} deviations"

    def _furthest(
        self, validation: Validation, start: Weights, cut: Callable[..., Weights], steps: Iterable[Any]
    ) -> Any:
        """The last step before accuracy falls too far."""
        floor, last = validation.measures(start).get("accuracy", 0) - self.loss, None
        for step in steps:
            if validation.measures(cut(start, step)).get("accuracy", 0) < floor:
                break
            last = step
        return last


@torch.no_grad()
def _activity(validation: Validation, model: nn.Module, layer: str, site: Any) -> Array:
    sums: list[Tensor] = []
    with model.get_submodule(layer).register_forward_hook(
        lambda _, __, output: sums.append(output.relu().transpose(0, 1).flatten(1).sum(1))
    ):
        for batch in validation.task.batches(site, 256):
            validation.forward(model, batch)
    return torch.stack(sums).sum(0).float().cpu().numpy()
