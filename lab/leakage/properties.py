"""Property inference: whether the batch behind an update has a property that the task does not ask about."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import Subset

from fedledger.aggregator.screens.blocks import unit
from fedledger.errors import BadInput
from fedledger.lab.leakage.membership import forest, roc_figures
from fedledger.lab.leakage.simulator import ATTACKER, VICTIM, Leak, LeakageSimulator, PrivacyAttack
from fedledger.lab.model_internals import features, trained_parameters
from fedledger.protocol.layout import Array, Weights
from fedledger.training import state_dict
from fedledger.training.networks import descend
from fedledger.training.randomness import seed_everything

_BATCH = 64
_RATE = 0.01


class PropertyInference(PrivacyAttack):
    """A forest that learns the property's trace from the attacker's own data, the second node's (Melis 2019).

    An example has the property if its mean value, or the one at `column`, is above the median of its class.
    """

    column: int | None = Field(default=None, ge=0, description="use a place in the flattened input, from 0")
    batches: int = Field(default=100, ge=4, description="use how many batches each side tries, 4 or more")

    def run(self, simulator: LeakageSimulator) -> Leak:
        """Fits the forest to the attacker's own updates, and scores it on the victim's."""
        weights = self.watched(simulator)
        known, known_truths = self._observe(simulator, ATTACKER, weights)
        seen, truths = self._observe(simulator, VICTIM, weights)
        return roc_figures(truths, forest().fit(known, known_truths).predict_proba(seen)[:, 1])

    def watched(self, simulator: LeakageSimulator) -> Weights:
        """Returns the global model from which the observed updates start."""
        return simulator.history().final

    def has_property(self, simulator: LeakageSimulator, node: int) -> Tensor:
        """Returns which of a node's examples have the property."""
        inputs, labels = simulator.examples(node)
        if (self.column or 0) >= inputs[0].numel():
            raise BadInput(f"attacks: property: column is past the input's {inputs[0].numel()} values; lower it")
        values = inputs.flatten(1).mean(1) if self.column is None else inputs.flatten(1)[:, self.column]
        has = torch.zeros(len(labels), dtype=torch.bool)
        for label in labels.unique():
            has[labels == label] = values[labels == label] > values[labels == label].quantile(0.5)
        if not has.any():
            raise BadInput(f"attacks: property: no example at node {node} has it; name a column that varies")
        return has

    def _observe(self, simulator: LeakageSimulator, node: int, weights: Weights) -> tuple[Array, Array]:
        has, random = self.has_property(simulator, node), simulator.random("property", node)
        truths, seen = np.arange(self.batches) % 2 == 1, []
        for round, truth in enumerate(truths, 1):
            rows = random.choice(np.flatnonzero(has == bool(truth)), simulator.task.terms.training.batch_size).tolist()
            seen.append(_pooled(simulator, simulator.observed(Subset(simulator.datasets[node], rows), round, weights)))
        return np.array(seen), truths


class ActivePropertyInference(PropertyInference):
    """Also trains the shared model to tell the property, so that others' updates show more of it (Melis 2019)."""

    weight: float = Field(default=0.7, gt=0, lt=1, description="use the property's share of the loss, under 1")
    steps: int = Field(default=30, ge=1, description="use the attacker's steps before each round, such as 30")

    def watched(self, simulator: LeakageSimulator) -> Weights:
        """Runs the federation again, and before each round trains on the task and a private head for the property."""
        (inputs, labels), has = simulator.examples(ATTACKER), self.has_property(simulator, ATTACKER).float()
        random, model = simulator.random("active property"), simulator.model(simulator.start)
        seed_everything(random.randint(2**31))
        head = nn.Linear(features(simulator.task, model, inputs[:1]).shape[1], 1)
        optimizer = torch.optim.Adam([*trained_parameters(simulator.layout, model), *head.parameters()], _RATE)

        def train_for_both(weights: Weights, rounds_left: int) -> Weights:
            model = simulator.model(weights)
            for _ in range(self.steps):
                rows = random.randint(len(labels), size=_BATCH)
                task_loss = cross_entropy(simulator.logits(model, inputs[rows]), labels[rows])
                guesses = head(features(simulator.task, model, inputs[rows]))[:, 0]
                descend(optimizer, task_loss.lerp(binary_cross_entropy_with_logits(guesses, has[rows]), self.weight))
            trained = state_dict.weights_of(model)
            return {name: trained[name] for name in weights}

        return simulator.federate(0, train_for_both).final


def _pooled(simulator: LeakageSimulator, change: Array) -> Array:
    """Each matrix's largest change in each row and in each column, and the other tensors as they are."""
    parts = []
    for tensor, values, _ in simulator.layout.spans():
        if tensor.role == "parameter" and tensor.size:
            matrix = change[values].reshape(tensor.shape[0] if len(tensor.shape) > 1 else 1, -1)
            parts += [matrix[0]] if len(matrix) == 1 else [np.abs(matrix).max(0), np.abs(matrix).max(1)]
    return unit(np.concatenate(parts))
