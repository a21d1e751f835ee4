"""Hides the part of a dense layer's input that says most about the example."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from fedledger.errors import BadInput
from fedledger.privacy.leakage_defences.protection import Protection, TrainingContext

_PROBES = 8
_NUDGE = 0.01


class Soteria(Protection):
    """Zeroes the columns of one layer's gradient whose inputs are largest for their sensitivity (Sun 2021).

    The paper takes one backward pass for each unit. A few random nudges of the input estimate them all at once.
    """

    reads_data: ClassVar[bool] = True
    changes_gradients: ClassVar[bool] = True

    dropped: float = Field(default=0.6, ge=0, lt=1, description="use a share of the layer's inputs, under 1")
    layer: str | None = Field(default=None, description="name a Linear layer, or leave it out for the last")

    def check(self, model: nn.Module) -> None:
        """Refuses a model without the layer to defend."""
        self.defended(model)

    def defended(self, model: nn.Module) -> nn.Linear:
        """Returns the named Linear layer, or the last one that trains."""
        layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) and module.weight.requires_grad
        }
        name = self.layer or next(reversed(layers), None)
        if name not in layers:
            raise BadInput(f"training.protections: soteria needs a Linear layer that trains; there are: {list(layers)}")
        return layers[name]

    @torch.no_grad()
    def gradients(self, context: TrainingContext, batch: Any) -> None:
        """Zeroes the defended layer's gradient for the inputs that say most about this batch."""
        if not (isinstance(batch, list | tuple) and isinstance(batch[0], Tensor) and batch[0].is_floating_point()):
            raise BadInput("training.protections: soteria needs batches that start with a float tensor; remove it")
        layer, seen = self.defended(context.model), list[Tensor]()

        def units(inputs: Tensor) -> Tensor:
            context.task.forward(context.model, (inputs, *batch[1:]))
            return seen.pop().reshape(-1, layer.in_features).float()

        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            context.model.eval()
            plain = units(batch[0])
            moves = torch.stack([units(batch[0] + _NUDGE * torch.randn_like(batch[0])) - plain for _ in range(_PROBES)])
            context.model.train()
        ratios = (plain.abs() / moves.norm(dim=0).clamp(min=1e-12)).sum(0)
        if layer.weight.grad is not None:
            layer.weight.grad[:, ratios.topk(int(self.dropped * len(ratios))).indices] = 0
