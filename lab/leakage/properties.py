"""Property inference: whether the batch behind an update has a property that the task does not ask about."""

import numpy as np
import torch
from pydantic import Field
from torch.utils.data import Subset

from fedledger.aggregator.screens.blocks import unit
from fedledger.errors import BadInput
from fedledger.lab.leakage.membership import forest, roc_figures
from fedledger.lab.leakage.simulator import VICTIM, Leak, LeakageSimulator, PrivacyAttack
from fedledger.protocol.layout import Array


class PropertyInference(PrivacyAttack):
    """A forest that learns the property's trace from the attacker's own data, the second node's (Melis 2019).

    An example has the property if its mean value, or the one at `column`, is above the median of its class.
    """

    column: int | None = Field(default=None, ge=0, description="use a place in the flattened input, from 0")
    batches: int = Field(default=100, ge=4, description="use how many batches each side tries, 4 or more")

    def run(self, simulator: LeakageSimulator) -> Leak:
        """Fits the forest to the attacker's own updates, and scores it on the victim's."""
        (known, truths), (seen, truth) = self._observe(simulator, VICTIM + 1), self._observe(simulator, VICTIM)
        return roc_figures(truth, forest().fit(known, truths).predict_proba(seen)[:, 1])

    def _observe(self, simulator: LeakageSimulator, node: int) -> tuple[Array, Array]:
        (inputs, labels), weights, random = (
            simulator.examples(node),
            simulator.history().final,
            simulator.random("property", node),
        )
        if (self.column or 0) >= inputs[0].numel():
            raise BadInput(f"attacks: property: column is past the input's {inputs[0].numel()} values; lower it")
        values = inputs.flatten(1).mean(1) if self.column is None else inputs.flatten(1)[:, self.column]
        has = torch.zeros(len(labels), dtype=torch.bool)
        for label in labels.unique():
            has[labels == label] = values[labels == label] > values[labels == label].quantile(0.5)
        if not has.any():
            raise BadInput(f"attacks: property: no example at node {node} has it; name a column that varies")
        dataset, truths, features = simulator.protect((inputs, labels)), np.arange(self.batches) % 2 == 1, []
        for round, truth in enumerate(truths, 1):
            rows = random.choice(np.flatnonzero(has == bool(truth)), simulator.task.terms.training.batch_size).tolist()
            update = simulator.update(node, round, Subset(dataset, rows), weights)
            features.append(_pooled(simulator, simulator.observed(update, weights)))
        return np.array(features), truths


def _pooled(simulator: LeakageSimulator, change: Array) -> Array:
    """Each matrix's largest change in each row and in each column, and the other tensors as they are."""
    parts = []
    for tensor, values, _ in simulator.layout.spans():
        if tensor.role == "parameter" and tensor.size:
            matrix = change[values].reshape(tensor.shape[0] if len(tensor.shape) > 1 else 1, -1)
            parts += [matrix[0]] if len(matrix) == 1 else [np.abs(matrix).max(0), np.abs(matrix).max(1)]
    return unit(np.concatenate(parts))
