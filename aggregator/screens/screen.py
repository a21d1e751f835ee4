"""What a screen is given, and what it must do. Screens judge; rules combine."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from fedledger.agreement import Policy
from fedledger.config import Section
from fedledger.layout import Array, Weights, moved
from fedledger.record import REMEMBERED_TURNS, Evidence, Measurement
from fedledger.seeds import derive
from fedledger.update import Update, Updates

if TYPE_CHECKING:
    from fedledger.learning.validation import Validation


class History(Protocol):
    """Earlier rounds."""

    def model(self, round: int) -> Weights:
        """The weights after a round; round 0 gives the starting model."""

    def parent(self, round: int) -> int:
        """The round whose model this one started from: the one before, unless that was overturned."""

    def turns(self, node: int) -> list[int]:
        """The rounds that a node took part in."""

    def update(self, round: int, node: int) -> Update | None: ...


@dataclass(frozen=True)
class RoundView:
    """All that a screen or a rule may know. Who is hostile is not in it.

    `state` is the screen's own, and survives restarts. It writes to `findings` whatever it found by
    optimisation. An auditor passes the aggregator's `findings` and `claimed`, and the screen then re-evaluates
    those and searches for nothing. `doubted` holds the nodes that earlier screens have left out of this round.
    """

    round: int
    updates: Updates
    history: History
    validation: "Validation | None"
    policy: Policy
    seed: bytes
    sketch_key: bytes
    state: dict[str, Array] = field(default_factory=dict)
    findings: dict[str, Array] = field(default_factory=dict)
    claimed: Measurement | None = None
    doubted: frozenset[int] = frozenset()

    @property
    def model(self) -> Weights:
        """The weights that this round's nodes started from."""
        return self.models(1)[0]

    def models(self, count: int) -> list[Weights]:
        """The last few global models, oldest first."""
        rounds = [self.history.parent(self.round)]
        while rounds[0] and len(rounds) < count:
            rounds.insert(0, self.history.parent(rounds[0]))
        return [self.history.model(round) for round in rounds]

    def moved(self, change: Array) -> Weights:
        """The model with a vector added to its parameters."""
        return moved(self.updates.layout, self.model, change)

    def earlier_turns(self, node: int) -> list[int]:
        """The last few."""
        end = bisect_left(turns := self.history.turns(node), self.round)
        return turns[max(0, end - REMEMBERED_TURNS) : end]

    def update(self, round: int, node: int) -> Update:
        """A node's update in this round or in an earlier turn. Under privacy a turn may be an abstention: zeros."""
        if round == self.round:
            return self.updates[self.updates.nodes.index(node)]
        layout = self.updates.layout
        return self.history.update(round, node) or Update.quantise(layout, np.zeros(layout.size, np.float32))


class Screen(Section):
    """Its fields are its settings in the config."""

    needs_validation: ClassVar[bool] = False
    needs_updates: ClassVar[bool] = True

    def measure(self, view: RoundView) -> Measurement:
        """May use floats and run models."""
        raise NotImplementedError

    def weights(self, measurement: Measurement, policy: Policy) -> dict[int, int]:
        """In thousandths, for the nodes that lose weight. An exact function of the measurement."""
        return {node: 0 for evidence in self.evidence(measurement, policy) for node in evidence.accused}

    def evidence(self, measurement: Measurement, policy: Policy) -> list[Evidence]:
        """What goes to the contract. An exact function of the measurement."""
        return []

    def caveat(self, measurement: Measurement, policy: Policy) -> str | None:
        """Why the screen could not judge this round, or not in full."""
        return measurement.abstained


def shuffled(key: bytes, label: object, count: int) -> Array:
    """A permutation by numpy's legacy generator, the one whose stream never changes between releases."""
    return generator(key, label).permutation(count)


def generator(key: bytes, label: object) -> np.random.RandomState:
    return np.random.RandomState(np.frombuffer(derive(key, label), np.uint32))
