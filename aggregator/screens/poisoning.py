"""Poisoning: updates that keep moving the model against the validation set.

An honest site with miscoded labels looks the same, so this costs weight and never stake.
"""

from statistics import median_low
from typing import ClassVar

import numpy as np

from fedledger.aggregator.screens.blocks import unit
from fedledger.aggregator.screens.screen import RoundView, Screen
from fedledger.agreement import Policy
from fedledger.layout import Array
from fedledger.record import Measurement, fixed

_MIN_NODES = 3
_MEMORY = 0.6
# An honest site with few classes loses about this much correlation with the targets.
_HONEST_LOSS = 0.2
_LIMIT = -80


class Poisoning(Screen):
    """Leaves out nodes whose updates work against the validation set (our own test).

    An update scores the correlation of its effect on the outputs with the model's errors, less any collapse in the
    model's fit. Unlike accuracy this ignores a shift towards the classes that a node holds, which every uneven site
    causes. A node's score is a running average over its turns.
    """

    needs_validation: ClassVar[bool] = True

    def measure(self, view: RoundView) -> Measurement:
        assert view.validation
        updates, scores = view.updates, {}
        if len(updates) < _MIN_NODES:
            return Measurement(abstained=f"fewer than {_MIN_NODES} updates")
        if (start := view.validation.fit(view.model)) is None:
            return Measurement(abstained="outputs are neither class scores nor values shaped like the targets")

        def centred(matrix: Array) -> Array:
            rows = matrix - matrix.mean(1, keepdims=True) if start.classes else matrix
            return unit(rows - rows.mean(0)).ravel()

        errors, targets = centred(start.errors), centred(start.targets)
        for row, node in enumerate(updates.nodes):
            moved = view.validation.fit(view.moved(updates[row].parameters(updates.layout)))
            score = -1.0
            if moved:
                lost = (centred(start.outputs) - centred(moved.outputs)) @ targets
                score = float(
                    np.nan_to_num(centred(moved.outputs - start.outputs) @ errors - max(0, lost - _HONEST_LOSS))
                )
            earlier = view.state.get(str(node), np.array([score]))
            view.state[str(node)] = _MEMORY * earlier + (1 - _MEMORY) * score
            scores[node] = fixed(view.state[str(node)][0])
        return Measurement(scores=scores)

    def weights(self, measurement: Measurement, policy: Policy) -> dict[int, int]:
        """The limit follows the median, which is high while an attack holds the model back, and near 0 otherwise."""
        if measurement.abstained:
            return {}
        limit = min(0, _LIMIT + min(typical := median_low(measurement.scores.values()), typical // 2))
        return {node: 0 for node, score in measurement.scores.items() if score < limit}
