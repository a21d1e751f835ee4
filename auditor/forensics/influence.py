"""Each site's influence on the model: its Shapley value for the fall in validation loss, from the stored updates.

This is the federated Shapley value (Wang 2020). Each round is a game whose coalitions are rebuilt from the round's
updates, and a site's value is the sum over the rounds. It sets no reward.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedledger.auditor.audit import Audit
from fedledger.auditor.forensics.tracing import with_updates
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import Failure
from fedledger.kernels.aggregate import weighted_mean
from fedledger.protocol.layout import Array, Weights, apply_delta
from fedledger.protocol.round_record import AggregationPlan, Kernel
from fedledger.reporting.progress import Progress

if TYPE_CHECKING:
    from fedledger.training.validation import Validation

Coalition = frozenset[int]


@dataclass(frozen=True)
class Influence:
    """Each node's Shapley value and name, by index. The values add up to `first_loss` less `last_loss`."""

    values: dict[int, float]
    names: dict[int, str | None]
    first_loss: float
    last_loss: float


def measure_influence(audit: Audit, pairs: int, progress: Progress) -> Influence:
    """Values every node over the standing rounds, from `pairs` of opposite orders of the nodes in each round."""
    validation = with_updates(audit)
    store, ledger = audit.verified_store, audit.ledger
    values = dict.fromkeys(range(len(ledger.nodes)), 0.0)
    with validation.threads():
        first_loss = loss = _loss(validation, store.model(0), "the starting model")
        for done, round in enumerate(ledger.line, 1):
            game = _RoundGame(store, validation, round.number, loss)
            orders = opposite_orders(game.nodes, pairs, np.random.default_rng(round.number))
            for node, value in shapley_values(game.gain, list(orders)).items():
                values[node] += value
            loss -= game.gain(frozenset(game.nodes))
            progress("Valuing", done, len(ledger.line))
    names = {node: store.agreement.terms.site_name(node) for node in values}
    return Influence(values, names, first_loss, loss)


def opposite_orders(nodes: list[int], pairs: int, random: np.random.Generator) -> Iterator[list[int]]:
    """Yields random orders, each followed by its reverse. One such pair is exact for any quadratic game."""
    for _ in range(pairs):
        order = random.permutation(nodes).tolist()
        yield order
        yield order[::-1]


def shapley_values(gain: Callable[[Coalition], float], orders: list[list[int]]) -> dict[int, float]:
    """Returns what each node adds to the gain of those before it, averaged over the orders."""
    values = dict.fromkeys(orders[0], 0.0)
    for order in orders:
        for place, node in enumerate(order):
            before = frozenset(order[:place])
            values[node] += (gain(before | {node}) - gain(before)) / len(orders)
    return values


class _RoundGame:
    """One round, as a game among the nodes that had weight.

    A coalition makes its weight's share of the round's real step, plus the amounts by which its clipped updates differ
    from the mean one. Under a weighted mean that is just its part of the sum. Under any rule, all the nodes together
    make the round's own model.
    """

    def __init__(self, store: VerifiedStore, validation: "Validation", round: int, loss_before: float) -> None:
        self._validation = validation
        self._name = f"a model of round {round}"
        self._loss_before = loss_before
        self._before, self._after = store.model(store.parent(round)), store.model(round)
        self._updates = store.updates(store.submissions(round))
        self._plan: AggregationPlan = store.private_record(round).recipe
        self.nodes = [self._updates.nodes[row] for row in self._plan.counted]
        self._mean = self._mean_of(self._plan.weights) if self.nodes else np.zeros(0)
        self._gains: dict[Coalition, float] = {frozenset(): 0.0}

    def gain(self, coalition: Coalition) -> float:
        if coalition not in self._gains:
            self._gains[coalition] = self._loss_before - _loss(self._validation, self._model(coalition), self._name)
        return self._gains[coalition]

    def _model(self, coalition: Coalition) -> Weights:
        if len(coalition) == len(self.nodes):
            return self._after
        rows = zip(self._updates.nodes, self._plan.weights, strict=True)
        weights = [weight if node in coalition else 0 for node, weight in rows]
        share = sum(weights) / sum(self._plan.weights)
        stepped = {name: _between(self._before[name], after, share) for name, after in self._after.items()}
        return apply_delta(self._updates.layout, stepped, share * (self._mean_of(weights) - self._mean))

    def _mean_of(self, weights: list[int]) -> Array:
        plan = AggregationPlan(kernel=Kernel.WEIGHTED_SUM, weights=weights, clips=self._plan.clips)
        return weighted_mean(self._updates, plan)


def _between(before: Array, after: Array, share: float) -> Array:
    """Counters and flags cannot take part of a step, and a mask of infinities that did not move must stay."""
    if after.dtype.kind in "biu":
        return after
    with np.errstate(invalid="ignore"):
        return np.where(after == before, after, before + share * (after - before)).astype(after.dtype)


def _loss(validation: "Validation", weights: Weights, name: str) -> float:
    loss = validation.measures(weights).get("loss", math.inf)
    if not math.isfinite(loss):
        raise Failure(f"influence cannot be measured, since {name} has no finite loss on the validation set")
    return loss
