"""A federation's history, folded from its events. Every party reads the chain through this."""

import threading
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from eth_utils.address import to_checksum_address

from fedledger.agreement import Agreement
from fedledger.code import code_hash
from fedledger.config import Config
from fedledger.contracts.events import Event, read_events
from fedledger.contracts.federation import Federation, Reverted
from fedledger.contracts.values import (
    Ballot,
    ChainTerms,
    Hashes,
    Outcome,
    Place,
    Stage,
    Status,
    evidence_from,
    from_struct,
    named,
)
from fedledger.document import to_hex
from fedledger.errors import BadInput, Malformed
from fedledger.record import Entry, Evidence, Offence, Part
from fedledger.seeds import select
from fedledger.store import AGREEMENT, Source, read_hashed


@dataclass
class Penalty:
    round: int
    offence: Offence
    transaction: str
    auditors: tuple[str, ...]
    stage: Stage = Stage.OPEN
    ballots: dict[str, Ballot] = field(default_factory=dict)


@dataclass
class NodeTrail:
    index: int
    address: str
    statuses: list[tuple[int, Status]]
    place: Place = Place.OUTSIDE
    selections: list[int] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)
    penalties: list[Penalty] = field(default_factory=list)
    strikes: list[tuple[int, Offence]] = field(default_factory=list)
    withdrawn_stake: int = 0
    withdrawn_reward: int = 0

    @property
    def status(self) -> Status:
        return self.statuses[-1][1]

    def status_at(self, block: int) -> Status:
        return next((status for since, status in reversed(self.statuses) if since <= block), Status.UNKNOWN)


@dataclass
class RoundTrail:
    number: int
    opened_at: int
    deadline: int
    basis: int
    seeds: tuple[str, ...]
    selected: list[int]
    commitments: dict[int, bytes] = field(default_factory=dict)
    sealed: bool = False
    outcome: Outcome | None = None
    finalised_at: int = 0
    entries: list[Entry] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    transactions: dict[str, None] = field(default_factory=dict)

    def nodes(self, *parts: Part) -> list[int]:
        return [entry.node for entry in self.entries if entry.part in parts]


class Trail:
    hashes: Hashes

    def __init__(self, federation: Federation) -> None:
        self.federation = federation
        self.aggregator = ""
        self.url: str | None = None
        self.auditors: list[str] = []
        self.approvals: dict[str, int] = {}
        self.nodes: list[NodeTrail] = []
        self.node_at: dict[str, NodeTrail] = {}
        self.rounds: list[RoundTrail] = []
        # The block in which the run ended.
        self.finished: int | None = None
        self.deployment = ""
        self._lock = threading.Lock()
        try:
            self.block: int = federation.read("deployedAt") - 1
        except Reverted:
            raise BadInput(f"the contract at {federation.address} is no federation") from None
        self.refresh()

    def refresh(self) -> None:
        with self._lock:
            head = self.federation.connection.web3.eth.block_number
            for event in list(read_events(self.federation, self.block + 1, head)):
                self._apply(event)
            self.block = max(self.block, head)

    @property
    def open_round(self) -> RoundTrail | None:
        return self.rounds[-1] if self.rounds and self.rounds[-1].outcome is None else None

    @property
    def finalised(self) -> int:
        return len(self.rounds) - (self.open_round is not None)

    def is_insider(self, address: str) -> bool:
        """Whether an account may read updates and secrets."""
        return address == self.aggregator or address in self.auditors

    def may_read_models(self, node: NodeTrail) -> bool:
        """While it is active, or if it stayed active until the run ended."""
        return node.status_at(self.finished or self.block) is Status.ACTIVE and node.status is not Status.BANNED

    def model_hash(self, round: int) -> str:
        """Round 0 is the starting model."""
        outcome = self.rounds[round - 1].outcome if round else None
        return outcome.model_hash if outcome else self.hashes.first_model

    def agreement(self, source: Source) -> Agreement:
        """The agreement from a store, once it is known to be the one that the contract enforces."""
        agreement = Agreement.decode(read_hashed(source, AGREEMENT, self.hashes.agreement))
        enforced = self.federation.terms
        expected = ChainTerms.of(agreement)
        # Another machine's logarithms may round the last millionth of epsilon the other way.
        if (
            abs(enforced.epsilon - expected.epsilon) > 1
            or enforced._replace(epsilon=0) != expected._replace(epsilon=0)
            or self.federation.policy() != agreement.policy
            or (self.hashes.code, self.hashes.validation) != (agreement.code, agreement.validation)
        ):
            raise Malformed("the contract enforces other terms than the agreement states")
        return agreement

    def require(self, config: Config) -> None:
        """What a party that may not read the store yet can check: that the chain holds its config's hashes."""
        if (config.terms.hash, code_hash(config.code_files)) != (self.hashes.config, self.hashes.code):
            raise BadInput(f"{config.path} or its task is not what this federation agreed on; ask the owner for both")

    def draw(self, seed: bytes, round: int, basis: int, count: int) -> list[int]:
        """The nodes that a round must select: of those active at block `basis`, with privacy budget left."""
        eligible = {
            node.index: bisect_left(node.selections, round)
            for node in self.nodes
            if node.status_at(basis) is Status.ACTIVE and bisect_left(node.turns, round) < self.federation.terms.turns
        }
        return select(seed, eligible, count)

    def most_turns(self, round: int, joining: Collection[int]) -> int:
        """The turns of the most-used node, once `joining` have taken part in `round`."""
        return max(bisect_left(node.turns, round) + (node.index in joining) for node in self.nodes)

    def _apply(self, event: Event) -> None:
        fields = event.fields
        match event.name:
            case "Agreed":
                self.hashes, self.deployment = from_struct(Hashes, fields["hashes"]), event.transaction
            case "AggregatorNamed":
                self.aggregator = to_checksum_address(fields["account"])
            case "AggregatorAnnounced":
                self.url = fields["url"]
            case "AuditorNamed":
                self.auditors.append(to_checksum_address(fields["account"]))
            case "Approved":
                self.approvals[to_checksum_address(fields["auditor"])] = fields["round"]
            case "Finished":
                self.finished = event.block
            case "NodeAdmitted":
                node = NodeTrail(
                    fields["node"], to_checksum_address(fields["account"]), [(event.block, Status.ADMITTED)]
                )
                self.nodes.append(node)
                self.node_at[node.address] = node
            case "RoundOpened" | "Committed" | "RoundSealed" | "RoundFinalised" | "EvidenceWeighed":
                self._apply_to_round(event, fields)
            case _ if "node" in fields:
                self._apply_to_node(event, fields)

    def _apply_to_round(self, event: Event, fields: dict[str, Any]) -> None:
        if event.name == "RoundOpened":
            seeds = tuple(map(to_hex, fields["seeds"]))
            self.rounds.append(
                RoundTrail(
                    fields["round"], event.block, fields["deadline"], fields["basis"], seeds, list(fields["selected"])
                )
            )
            for node in fields["selected"]:
                if node < len(self.nodes):
                    self.nodes[node].selections.append(fields["round"])
        round = self.rounds[fields["round"] - 1]
        self.rounds[-1].transactions[event.transaction] = None
        match event.name:
            case "Committed":
                round.commitments[fields["node"]] = fields["root"]
            case "RoundSealed":
                round.sealed = True
            case "RoundFinalised":
                round.entries = [from_struct(Entry, entry) for entry in fields["entries"]]
                round.finalised_at, round.outcome = event.block, from_struct(Outcome, fields["outcome"])
                for node in round.nodes(Part.INCLUDED, Part.EXCLUDED):
                    self.nodes[node].turns.append(round.number)
            case "EvidenceWeighed":
                round.evidence.append(evidence_from(fields["evidence"]))

    def _apply_to_node(self, event: Event, fields: dict[str, Any]) -> None:
        node = self.nodes[fields["node"]]
        match event.name:
            case "StatusChanged":
                node.statuses.append((event.block, named(Status, fields["status"])))
            case "StakeMoved":
                node.place = named(Place, fields["place"])
            case "Struck":
                node.strikes.append((fields["round"], named(Offence, fields["offence"])))
            case "Penalised":
                offence = named(Offence, fields["offence"])
                node.penalties.append(Penalty(fields["round"], offence, event.transaction, tuple(self.auditors)))
            case "Voted":
                node.penalties[-1].ballots[to_checksum_address(fields["auditor"])] = named(Ballot, fields["ballot"])
            case "CaseMoved":
                node.penalties[-1].stage = named(Stage, fields["stage"])
            case "Withdrawn":
                node.withdrawn_stake += fields["stake"]
                node.withdrawn_reward += fields["reward"]
