"""Poisoning: an update that leaves the model at odds with the validation set.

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
_POWER_FROM = 150


class Poisoning(Screen):
    """Leaves out updates that fit the validation set far worse than most (our own test).

    The score is the correlation of a node's model's outputs with the targets. Unlike accuracy it ignores a
    shift towards the classes that a node holds, which honest uneven sites all cause.
    """

    needs_validation: ClassVar[bool] = True

    def measure(self, view: RoundView) -> Measurement:
        assert view.validation
        updates, scores = view.updates, {}
        if len(updates) < _MIN_NODES:
            return Measurement(abstained=f"fewer than {_MIN_NODES} updates")
        for row, node in enumerate(updates.nodes):
            if (found := view.validation.outputs(view.moved(updates[row].parameters(updates.layout)))) is None:
                return Measurement(abstained="outputs are neither class scores nor values shaped like the targets")
            outputs, targets = found
            finite = np.isfinite(outputs).all()
            scores[node] = fixed(
                float(np.vdot(_centred(outputs, targets), _centred(targets, targets))) if finite else -1
            )
        return Measurement(scores=scores)

    def weights(self, measurement: Measurement, policy: Policy) -> dict[int, int]:
        if self.caveat(measurement, policy):
            return {}
        typical = median_low(measurement.scores.values())
        return {node: 0 for node, score in measurement.scores.items() if 10 * score < typical}

    def caveat(self, measurement: Measurement, policy: Policy) -> str | None:
        if measurement.abstained or median_low(measurement.scores.values()) >= _POWER_FROM:
            return measurement.abstained
        return "the typical update does not fit the validation set yet"


def _centred(matrix: Array, targets: Array) -> Array:
    if targets.shape[1] > 1 and (targets.sum(1) == 1).all():
        matrix = matrix - matrix.mean(1, keepdims=True)
    return unit(matrix - matrix.mean(0))
