"""The public facts of one round, which the aggregator, the nodes and the auditors all work from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from fedledger.crypto.eip712 import Domain
from fedledger.protocol.agreement import Agreement
from fedledger.protocol.document import from_hex
from fedledger.protocol.layout import Weights
from fedledger.secure_aggregation.fixed_point import FixedPointEncoder
from fedledger.secure_aggregation.graph import SecAggGraph


class ModelHistory(Protocol):
    """The models of earlier rounds."""

    def model(self, round: int) -> Weights:
        """Returns the weights after a round. Round 0 gives the starting model."""

    def parent(self, round: int) -> int:
        """Returns the round whose model this one started from: the one before, unless that was overturned."""


@dataclass(frozen=True)
class RoundContext:
    """One opened round. `members` gives each selected node's address, and `auditor` is the round's first auditor."""

    agreement: Agreement
    domain: Domain
    number: int
    members: dict[int, str]
    auditor: str
    parent_model_hash: str
    history: ModelHistory

    @property
    def model(self) -> Weights:
        """The weights that the round starts from."""
        return self.history.model(self.history.parent(self.number))

    @property
    def quorum(self) -> int:
        """The submissions without which the round is skipped."""
        return self.agreement.terms.quorum_of(len(self.members))

    @cached_property
    def graph(self) -> SecAggGraph:
        """Who masks with whom in this round's secure aggregation."""
        seed = from_hex(self.parent_model_hash)
        return SecAggGraph(self.domain, self.number, self.members, seed, self.agreement.terms.round_size)

    @cached_property
    def encoder(self) -> FixedPointEncoder:
        """The fixed-point scale on which this round's hidden updates are summed."""
        parent = self.history.parent(self.number)
        before = self.history.model(self.history.parent(parent) if parent else 0)
        return FixedPointEncoder.after(self.agreement.layout, before, self.model, len(self.members))
