"""Backdoors: a node whose recent updates teach the model a trigger. No trigger is known beforehand."""

from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedledger.aggregator.screens.screen import RoundView, Screen, generator
from fedledger.agreement import Policy
from fedledger.layout import Weights
from fedledger.record import Evidence, Measurement, Test, fixed

if TYPE_CHECKING:
    from fedledger.learning.trigger import Trigger, TriggerSearch
    from fedledger.learning.validation import Validation

_RECENT_UPDATES = 4
_MOST_SEARCHES = 6
# Divided by the cost of one forward pass, this gives the number of nodes that a round can search.
_SEARCH_FLOPS = 5_000_000


class Backdoor(Screen):
    """A search is costly, so each round takes the last round's suspects and the nodes longest unsearched."""

    needs_validation: ClassVar[bool] = True

    def measure(self, view: RoundView) -> Measurement:
        assert view.validation
        search = _search_on(view.validation)
        if search.obstacle:
            return Measurement(abstained=search.obstacle)
        scores = {}
        for node in view.claimed.scores if view.claimed else self._due(view, search):
            search.compare(view.model, _taught(view, node))
            if view.claimed:
                scores[node] = fixed(search.scores([_trigger(view.findings, node)])[0])
            else:
                scores[node] = self._examine(view, search, node)
        return Measurement(scores=scores)

    def evidence(self, measurement: Measurement, policy: Policy) -> list[Evidence]:
        scores = measurement.scores.items()
        return [Evidence(test=Test.TRIGGER, node=node, score=it) for node, it in scores if it >= policy.trigger_from]

    def _due(self, view: RoundView, search: "TriggerSearch") -> list[int]:
        suspects = [node for node in view.updates.nodes if f"{node}/mask" in view.state]
        others = [node for node in view.updates.nodes if node not in suspects]
        generator(view.seed, "order").shuffle(others)
        others.sort(key=lambda node: int(view.state.get(f"{node}/searched", np.zeros(1))[0]))
        return sorted(suspects + others[: min(max(_SEARCH_FLOPS // search.flops, 1), _MOST_SEARCHES)])

    def _examine(self, view: RoundView, search: "TriggerSearch", node: int) -> int:
        seed = generator(view.seed, node).randint(2**31)
        triggers = search.find(seed, blended=False) + search.find(seed, blended=True)
        if f"{node}/mask" in view.state:
            triggers.append(_trigger(view.state, node))
        score, best = max(zip(search.scores(triggers), triggers, strict=True), key=lambda scored: scored[0])
        found = {f"{node}/target": np.array([best.target]), f"{node}/mask": best.mask, f"{node}/pattern": best.pattern}
        view.findings.update(found)
        view.state[f"{node}/searched"] = np.array([view.round])
        if 4 * fixed(score) >= 3 * view.policy.trigger_from:
            view.state.update(found)
        else:
            for name in found:
                view.state.pop(name, None)
        return fixed(score)


@lru_cache(maxsize=1)
def _search_on(validation: "Validation") -> "TriggerSearch":
    from fedledger.learning.trigger import TriggerSearch

    return TriggerSearch(validation)


def _trigger(arrays: Weights, node: int) -> "Trigger":
    from fedledger.learning.trigger import Trigger

    return Trigger(int(arrays[f"{node}/target"][0]), arrays[f"{node}/mask"], arrays[f"{node}/pattern"])


def _taught(view: RoundView, node: int) -> Weights:
    earlier = (view.history.update(turn, node) for turn in view.earlier_turns(node)[1 - _RECENT_UPDATES :])
    updates = [*filter(None, earlier), view.updates[view.updates.nodes.index(node)]]
    return view.moved(sum(update.parameters(view.updates.layout) for update in updates) / np.float32(len(updates)))
