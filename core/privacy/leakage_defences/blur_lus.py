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
        moved = [
            (it.grad, it - context.start[name]) for name, it in context.model.named_parameters() if it.requires_grad
        ]
        if torch.stack([way.norm() for _, way in moved]).norm() > self.radius:
            for slope, way in moved:
                if slope is not None:
                    slope.add_(way, alpha=self.pull)

    def update(self, context: TrainingContext, change: Array) -> None:
        task, model = context.task, context.model.eval()
        model.zero_grad()
        for batch in task.batches(context.dataset, max(128, task.terms.training.batch_size)):
            task.loss(*task.forward(model, batch)).backward()
        parameters = dict(model.named_parameters())
        for tensor, values, _ in context.layout.spans():
            if tensor.role == "parameter" and tensor.size and (slope := parameters[tensor.name].grad) is not None:
                scores = np.abs(flat(state_dict.master(slope.to_dense())) * change[values])
                keep_largest(change[values], scores, self.dropped)
