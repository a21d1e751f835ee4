"""Shrinks an update before central privacy clips it, so that clipping takes less."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from fedledger.privacy.leakage_defences.protection import Protection, TrainingContext, keep_largest
from fedledger.protocol.layout import Array, flat
from fedledger.training import state_dict


class BlurLus(Protection):
    """Pulls training back inside a radius, then keeps the changes that matter most to the loss (Cheng 2022)."""

    reads_data: ClassVar[bool] = True
    changes_gradients: ClassVar[bool] = True

    radius: float = Field(default=0.3, gt=0, description="use about the clip norm, such as 0.3")
    pull: float = Field(default=0.4, ge=0, description="use the weight of the squared distance, such as 0.4")
    dropped: float = Field(default=0.7, ge=0, lt=1, description="use a share of the values, under 1")

    @torch.no_grad()
    def gradients(self, context: TrainingContext, batch: Any) -> None:
        """Adds the gradient of BLUR's penalty, which is zero inside the radius."""
        trained = {name: tensor for name, tensor in context.model.named_parameters() if tensor.requires_grad}
        moved = [(parameter.grad, parameter - context.start[name]) for name, parameter in trained.items()]
        if torch.stack([delta.norm() for _, delta in moved]).norm() > self.radius:
            for grad, delta in moved:
                if grad is not None:
                    grad.add_(delta, alpha=self.pull)

    def update(self, context: TrainingContext, change: Array) -> None:
        """Applies LUS: each tensor keeps the changes with the largest product of change and gradient."""
        task, model = context.task, context.model.eval()
        model.zero_grad()
        for batch in task.batches(context.dataset, max(128, task.terms.training.batch_size)):
            task.loss(*task.forward(model, batch)).backward()
        parameters = dict(model.named_parameters())
        for tensor, values, _ in context.layout.spans():
            grad = parameters[tensor.name].grad if tensor.role == "parameter" and tensor.size else None
            if grad is not None:
                scores = np.abs(flat(state_dict.master(grad.to_dense())) * change[values])
                keep_largest(change[values], scores, self.dropped)
