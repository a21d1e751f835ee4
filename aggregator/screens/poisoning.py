"""Poisoning: updates that keep moving the model against the validation set.

An honest site with miscoded labels looks the same, so this costs weight and never stake.
"""

from statistics import median_low
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedledger.aggregator.screens.blocks import robust_deviation, unit
from fedledger.aggregator.screens.screen import Screen
from fedledger.aggregator.view import RoundView
from fedledger.agreement import Policy
from fedledger.layout import Array, Weights
from fedledger.record import ONE, Measurement, fixed

if TYPE_CHECKING:
    from fedledger.learning.validation import Fit

_MIN_NODES = 3
_MEMORY = 0.6
# An honest site with few classes loses about this much correlation with the targets.
_HONEST_LOSS = 0.2
_LIMIT = -80
_LONG_TURNS = 10
# How far a node may trail the median one: this much at least, or this many robust deviations of this many nodes.
_LEAST_GAP = 0.08
_GAP_DEVIATIONS = 4
_GAP_NODES = 10
_LEAST_FLOOR = 0.03
_FLOOR_MULTIPLE = 20
_FLOOR_MEMORY = 0.7
# Where the typical node leans this far towards one class, honest floors are high too.
_TYPICAL_LEANING = (0.18, 0.22)
# An average over many turns is steadier, so it has a lower limit, and holds in more uneven federations.
_LASTING_FLOOR = 0.06
_LASTING_LEANING = (0.3, 0.36)


class Poisoning(Screen):
    """Leaves out nodes whose updates work against the validation set (our own test).

    An update scores the correlation of its effect on the outputs with the model's errors, less any collapse in the
    model's fit. Unlike accuracy this ignores a shift towards the classes that a node holds, which every uneven site
    causes. A node's score is its standing over its turns, and is lower for a few turns after a high floor.
    """

    needs_validation: ClassVar[bool] = True

    def measure(self, view: RoundView) -> Measurement:
        updates, effects, floors, leanings = view.updates, {}, {}, []
        if len(updates) < _MIN_NODES:
            return Measurement(abstained=f"fewer than {_MIN_NODES} updates")
        if (start := view.clean.fit(view.model)) is None:
            return Measurement(abstained="outputs are neither class scores nor values shaped like the targets")

        def centred(matrix: Array) -> Array:
            rows = matrix - matrix.mean(1, keepdims=True) if start.classes else matrix
            return unit(rows - rows.mean(0)).ravel()

        errors, targets = centred(start.errors), centred(start.targets)
        for row, node in enumerate(updates.nodes):
            moved = view.clean.fit(view.model_of(row))
            score = -1.0
            if moved:
                lost = (centred(start.outputs) - centred(moved.outputs)) @ targets
                score = float(
                    np.nan_to_num(centred(moved.outputs - start.outputs) @ errors - max(0, lost - _HONEST_LOSS))
                )
            effects[node] = score
            floors[node], leaning = hedging(moved) if moved else (0.0, 0.0)
            leanings.append(leaning)
        power = np.interp(median_low(leanings), _TYPICAL_LEANING, (1, 0))
        limit, scores = max(_LEAST_FLOOR, _FLOOR_MULTIPLE * median_low(floors.values())), {}
        usual, lasting_power = (
            2 * median_low(floors.values()),
            np.interp(median_low(leanings), _LASTING_LEANING, (1, 0)),
        )
        excesses = {node: float(lasting_power * max(0, own - usual)) for node, own in floors.items()}
        standings = _standings(view.state, effects, excesses)
        for node, own in floors.items():
            earlier = view.state.get(f"{node}/floor", np.zeros(1))
            view.state[f"{node}/floor"] = doubt = np.maximum(_FLOOR_MEMORY * earlier, min(power * own / limit, 3))
            scores[node] = fixed(min(standings[node], 1 - doubt[0]))
        return Measurement(scores=scores)

    def weights(self, measurement: Measurement, policy: Policy) -> dict[int, int]:
        """The limit follows the median, which is high while an attack holds the model back, and near 0 otherwise."""
        if measurement.abstained:
            return {}
        limit = min(0, _LIMIT + min(typical := median_low(measurement.scores.values()), typical // 2))
        return {node: 0 for node, score in measurement.scores.items() if score < limit}

    def reason(self, node: int, measurement: Measurement, policy: Policy) -> str:
        return (
            f"Its updates work against the validation set, with a score of {measurement.scores[node] / ONE:.2f}; "
            "check the site's labels and the units of its inputs."
        )


def _standings(state: Weights, effects: dict[int, float], excesses: dict[int, float]) -> dict[int, float]:
    """The lowest of each node's recent effect, its lasting one, and how near to the others its effect and floor stay.

    Once the model has settled, poison shows only as a small effect that never turns positive. Before a backdoor is
    learnt, it shows only as a lasting gap from the other nodes, which one round's noise would hide.
    """
    usual, rows = median_low(effects.values()), []
    for node, effect in effects.items():
        state[str(node)] = recent = _MEMORY * state.get(str(node), np.array([effect])) + (1 - _MEMORY) * effect
        turns, *lasting = state.get(f"{node}/lasting", np.zeros(4))
        turns = min(turns + 1, _LONG_TURNS)
        lasting = lasting + (np.array([effect, usual - effect, excesses[node]]) - lasting) / turns
        state[f"{node}/lasting"] = np.array([turns, *lasting])
        rows.append([recent[0], *lasting])
    recents, lastings, gaps, floors = np.array(rows).T
    apart = np.maximum(gaps / max(_LEAST_GAP, _GAP_DEVIATIONS * robust_deviation(gaps)), floors / _LASTING_FLOOR)
    nearness = 1 - np.minimum(apart, 3) * (len(rows) >= _GAP_NODES)
    return dict(zip(effects, np.min([recents, lastings, nearness], 0).tolist(), strict=True))


def hedging(fit: "Fit") -> tuple[float, float]:
    """A model's floor, and how far it leans towards one class, from 0 to 1.

    The floor is the probability that it gives one class on the examples of every class, even the least like it. Until
    a node's model has learnt its trigger, it hedges like this on all inputs. A site that holds little but one class
    raises that class far more, on most inputs, and is spared.
    """
    counts = fit.targets.sum(0)
    if not fit.classes or np.count_nonzero(counts) < 3:
        return 0.0, 0.0
    odds = np.exp(fit.outputs - fit.outputs.max(1, keepdims=True))
    by_class = (fit.targets.T @ (odds / odds.sum(1, keepdims=True)))[counts > 0] / counts[counts > 0, None]
    floor = (by_class.min(0) * np.interp(np.median(by_class, 0), (0.5, 0.65), (1, 0))).max()
    return float(floor), float((by_class.sum(0).max() - 1) / (len(by_class) - 1))
