"""Backdoors: a node whose recent updates teach the model a trigger. No trigger is known beforehand."""

from functools import lru_cache
from statistics import median_low
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedledger.aggregator.screens.screen import Screen
from fedledger.aggregator.view import RoundView, generator
from fedledger.agreement import Policy
from fedledger.layout import Weights
from fedledger.record import ONE, Evidence, Measurement, Test, fixed

if TYPE_CHECKING:
    from fedledger.learning.canvas import Trigger
    from fedledger.learning.trigger import Scan, TriggerSearch
    from fedledger.learning.validation import Validation

_RECENT_UPDATES = 2
_LAST = "last"
_MOST_SCANS = 32
_NOMINATING_PEAK = 3.5
_MOST_SEARCHES = 4
# Divided by the cost of one forward pass, this gives the number of nodes that a round can search.
_SEARCH_BUDGET = 2_500_000


class Backdoor(Screen):
    """Searches for a trigger that a node's updates teach (our own test, after Wang 2019).

    A cheap scan of each update nominates a few nodes for a search, and the longest unsearched take a turn too,
    sooner if another screen doubts them. Accomplices share a trigger, so the last one found is tried on
    every update from then on.
    """

    needs_validation: ClassVar[bool] = True

    def measure(self, view: RoundView) -> Measurement:
        from fedledger.learning.validation import MODEL_ERRORS

        if view.claimed and view.claimed.abstained:
            return Measurement(abstained=view.claimed.abstained)
        hunt = _Hunt(view, search := _search_on(view.clean))
        try:
            if search.obstacle:
                return Measurement(abstained=search.obstacle)
            search.start_from(view.model)
            if view.claimed:
                for node in view.claimed.scores:
                    hunt.try_on(node, [_trigger(view.findings, node)], alone=bool(view.findings[f"{node}/alone"].any()))
            else:
                hunt.run()
        except MODEL_ERRORS as error:
            return Measurement(abstained=f"the model raised {type(error).__name__} on stamped inputs")
        return Measurement(scores={node: score for node, (score, *_) in sorted(hunt.best.items())})

    def weights(self, measurement: Measurement, policy: Policy) -> dict[int, int]:
        scores = {} if self.caveat(measurement, policy) else measurement.scores
        return {node: 0 for node, score in scores.items() if _suspect(score, policy)}

    def evidence(self, measurement: Measurement, policy: Policy) -> list[Evidence]:
        scores = {} if self.caveat(measurement, policy) else measurement.scores
        limit = policy.trigger_from
        return [Evidence(test=Test.TRIGGER, node=node, score=score) for node, score in scores.items() if score >= limit]

    def reason(self, node: int, measurement: Measurement, policy: Policy) -> str:
        return (
            "Its update teaches the model to put inputs with a small pattern in one class, with a trigger score of "
            f"{measurement.scores[node] / ONE:.1f} where the limit is {policy.trigger_from / 2 / ONE:g}; check the "
            "site's inputs for a mark, such as a stamp or a label, that goes with one class."
        )

    def caveat(self, measurement: Measurement, policy: Policy) -> str | None:
        scores = measurement.scores.values()
        if scores and max(scores) >= policy.trigger_from and 2 * median_low(scores) >= policy.trigger_from:
            return "most nodes teach a small pattern, so it is taken for a feature of the task"
        return measurement.abstained


class _Hunt:
    """One round's search. The state holds the last trigger and each suspect's, and when each node was looked at."""

    def __init__(self, view: RoundView, search: "TriggerSearch") -> None:
        self._view = view
        self._search = search
        self._seed = generator(view.seed, "search").randint(2**31)
        self.best: dict[int, tuple[int, Trigger, bool]] = {}

    def run(self) -> None:
        view = self._view
        suspects = {node: _trigger(view.state, node) for node in view.updates.nodes if f"{node}/mask" in view.state}
        for node, trigger in suspects.items():
            self.try_on(node, [trigger])
        scans = {node: self._scan(node) for node in self._longest_without("scanned", self._unproven())[:_MOST_SCANS]}
        room = min(max(_SEARCH_BUDGET // self._search.cost, 1), _MOST_SEARCHES)
        nominated = [
            node for node in sorted(scans, key=lambda it: -scans[it].peak) if scans[node].peak >= _NOMINATING_PEAK
        ]
        searched = {*nominated[:room], *suspects.keys() & scans.keys()}
        for group in (view.doubted, scans):
            waiting = [node for node in scans if node in group and node not in searched]
            searched |= {*self._longest_without("searched", waiting)[: -(-room // 2)]}
        for node in sorted(searched):
            self._search_in(node, scans[node], [suspects[node]] if node in suspects else [])
        if self.best and (leader := max(self.best.values(), key=lambda it: it[0]))[0] >= view.policy.trigger_from:
            for node in scans.keys() & self._unproven():
                self.try_on(node, [leader[1]])
            view.state.update(_arrays(leader[1], _LAST))
        # An update that follows a clean one would be diluted by it.
        for node in scans.keys() & self._unproven() if f"{_LAST}/mask" in view.state else ():
            self.try_on(node, [_trigger(view.state, _LAST)], alone=True)
        self._keep()

    def try_on(self, node: int, triggers: list["Trigger"], alone: bool = False) -> None:
        self._look_at(node, alone)
        scored = [(fixed(score), it, alone) for score, it in zip(self._search.scores(triggers), triggers, strict=True)]
        self.best[node] = max([*scored, self.best[node]] if node in self.best else scored, key=lambda it: it[0])

    def _scan(self, node: int) -> "Scan":
        self._look_at(node)
        self._view.state[f"{node}/scanned"] = np.array([self._view.round])
        return self._search.scan(self._seed)

    def _search_in(self, node: int, scan: "Scan", known: list["Trigger"]) -> None:
        self._look_at(node)
        self._view.state[f"{node}/searched"] = np.array([self._view.round])
        self.try_on(node, self._search.find(self._seed, scan, known))

    def _keep(self) -> None:
        view = self._view
        for node, (score, trigger, alone) in self.best.items():
            view.findings.update(arrays := _arrays(trigger, node), **{f"{node}/alone": np.array([alone])})
            view.state.update(arrays)
            for name in () if _suspect(score, view.policy) else arrays:
                del view.state[name]

    def _unproven(self) -> list[int]:
        limit = self._view.policy.trigger_from
        return [node for node in self._view.updates.nodes if node not in self.best or self.best[node][0] < limit]

    def _longest_without(self, attention: str, nodes: list[int]) -> list[int]:
        shuffled: list[int] = generator(self._view.seed, attention).permutation(nodes).tolist()
        return sorted(shuffled, key=lambda node: int(self._view.state.get(f"{node}/{attention}", np.zeros(1))[0]))

    def _look_at(self, node: int, alone: bool = False) -> None:
        """At its recent updates, or at this round's `alone`."""
        view = self._view
        turns = [view.round] if alone else [*view.earlier_turns(node), view.round][-_RECENT_UPDATES:]
        taught = np.mean([view.update(turn, node).parameters(view.updates.layout) for turn in turns], axis=0)
        self._search.look_at(view.moved(taught))


def _suspect(score: int, policy: Policy) -> bool:
    """Leaving an update out is cheap, so that starts short of a strike."""
    return 2 * score >= policy.trigger_from


@lru_cache(maxsize=1)
def _search_on(validation: "Validation") -> "TriggerSearch":
    from fedledger.learning.trigger import TriggerSearch

    return TriggerSearch(validation)


def _arrays(trigger: "Trigger", node: int | str) -> Weights:
    parts = {"target": np.array([trigger.target]), "mask": trigger.mask, "pattern": trigger.pattern}
    return {f"{node}/{part}": array for part, array in parts.items()}


def _trigger(arrays: Weights, node: int | str) -> "Trigger":
    from fedledger.learning.canvas import Trigger

    return Trigger(int(arrays[f"{node}/target"][0]), arrays[f"{node}/mask"], arrays[f"{node}/pattern"])
