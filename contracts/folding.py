"""What a federation's events add up to."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from eth_utils.address import to_checksum_address

from fedledger.contracts.events import Event
from fedledger.contracts.values import (
    Ballot,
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
from fedledger.layout import Array
from fedledger.record import Entry, Evidence, Offence, Part

# An entry's five words.
_ENTRY = np.dtype(
    {"names": list(Entry.model_fields), "formats": [*[">u4"] * 4, "V32"], "offsets": [28, 60, 92, 124, 128]}
)


@dataclass
class Penalty:
    round: int
    offence: Offence
    transaction: str
    stage: Stage = Stage.OPEN
    ballots: dict[str, Ballot] = field(default_factory=dict)
    appeal: str | None = None


@dataclass
class NodeTrail:
    """`turns` holds every round that used its update, and `standing_turns` those that were not overturned."""

    index: int
    address: str
    statuses: list[tuple[int, Status]]
    place: Place = Place.OUTSIDE
    selections: list[int] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)
    standing_turns: list[int] = field(default_factory=list)
    penalties: list[Penalty] = field(default_factory=list)
    strikes: list[tuple[int, Offence]] = field(default_factory=list)
    charges: list[tuple[str, str]] = field(default_factory=list)
    withdrawn_stake: int = 0
    withdrawn_reward: int = 0

    @property
    def status(self) -> Status:
        return self.statuses[-1][1]

    def status_at(self, block: int) -> Status:
        return next((status for since, status in reversed(self.statuses) if since <= block), Status.UNKNOWN)


@dataclass
class RoundTrail:
    """A round is void once it or one that it builds on is overturned, or if its aggregator left it open.

    `committed` holds the roots that nodes sent themselves. The entries are decoded when they are asked for.
    """

    number: int
    parent: int
    aggregator: str
    opened_at: int
    deadline: int
    basis: int
    seeds: tuple[str, ...]
    selected: list[int]
    committed: dict[int, bytes] = field(default_factory=dict)
    outcome: Outcome | None = None
    finalised_at: int = 0
    finalised_in: str = ""
    encoded_entries: bytes = b""
    evidence: list[Evidence] = field(default_factory=list)
    transactions: dict[str, None] = field(default_factory=dict)
    void: bool = False
    impeached_by: list[str] = field(default_factory=list)
    overturned_by: str | None = None

    @property
    def commitments(self) -> dict[int, bytes]:
        return self._roots if self.outcome else self.committed

    @property
    def entries(self) -> list[Entry]:
        return [
            Entry(node=node, part=part, weight=weight, clip=clip, root=to_hex(root))
            for node, part, weight, clip, root in self._table.tolist()
        ]

    def nodes(self, *parts: Part) -> list[int]:
        nodes, played = (self._table[name].tolist() for name in ("node", "part"))
        return [node for node, part in zip(nodes, played, strict=True) if part in parts]

    @property
    def _table(self) -> Array:
        return np.frombuffer(self.encoded_entries, _ENTRY)

    @cached_property
    def _roots(self) -> dict[int, bytes]:
        return dict(self._table[["node", "root"]].tolist())


@dataclass(frozen=True)
class Repair:
    auditor: str
    round: int
    without: list[int]


class Folded:
    """`line` holds the standing rounds in order. `finished` is the block in which the run ended."""

    hashes: Hashes

    def clear(self) -> None:
        self.deployment = ""
        self.aggregator = ""
        self.bonds: dict[str, Place] = {}
        self.url: str | None = None
        self.auditors: list[str] = []
        self.approvals: dict[str, int] = {}
        self.nodes: list[NodeTrail] = []
        self.node_at: dict[str, NodeTrail] = {}
        self.rounds: list[RoundTrail] = []
        self.line: list[RoundTrail] = []
        self.repairs: dict[str, Repair] = {}
        self.finished: int | None = None
        self.extended_to: int | None = None

    @property
    def tip(self) -> int:
        """The round that made the current model; 0 stands for the starting model."""
        return self.line[-1].number if self.line else 0

    @property
    def open_round(self) -> RoundTrail | None:
        return next((round for round in self.rounds[-1:] if round.outcome is None and not round.void), None)

    def apply(self, event: Event) -> None:
        fields = event.fields
        match event.name:
            case "Agreed":
                self.hashes, self.deployment = from_struct(Hashes, fields["hashes"]), event.transaction
            case "AggregatorNamed":
                self.aggregator, self.url = to_checksum_address(fields["account"]), None
                if abandoned := self.open_round:
                    abandoned.void = True
            case "AggregatorAnnounced":
                self.url = fields["url"]
            case "BondMoved":
                self.bonds[to_checksum_address(fields["aggregator"])] = named(Place, fields["place"])
            case "AuditorNamed":
                self.auditors[fields["seat"] : fields["seat"] + 1] = [to_checksum_address(fields["account"])]
                self.approvals[self.auditors[fields["seat"]]] = 0
            case "Approved":
                self.approvals[to_checksum_address(fields["auditor"])] = fields["round"]
            case "Finished":
                self.finished = event.block
            case "Extended":
                self.finished, self.extended_to = None, fields["rounds"]
            case "Repaired":
                repair = Repair(to_checksum_address(fields["auditor"]), fields["round"], list(fields["without"]))
                self.repairs[to_hex(fields["modelHash"])] = repair
            case "NodeAdmitted":
                self._admit(fields["node"], to_checksum_address(fields["account"]), event.block)
            case "Impeached":
                self.rounds[fields["round"] - 1].impeached_by.append(to_checksum_address(fields["auditor"]))
            case "Overturned":
                self._overturn(fields["round"], fields["challenger"])
            case "RoundOpened" | "Committed" | "RoundFinalised" | "EvidenceWeighed":
                self._apply_to_round(event, fields)
            case _ if "node" in fields:
                self._apply_to_node(event, fields)

    def _admit(self, index: int, address: str, block: int) -> None:
        self.node_at[address] = NodeTrail(index, address, [(block, Status.ADMITTED)])
        self.nodes.append(self.node_at[address])

    def _overturn(self, number: int, challenger: str) -> None:
        self.rounds[number - 1].overturned_by = to_checksum_address(challenger) if int(challenger, 16) else "auditors"
        for round in self.rounds[number - 1 :]:
            round.void = True
        self.line, self.finished = [round for round in self.line if not round.void], None
        for node in self.nodes:
            node.standing_turns = [turn for turn in node.standing_turns if turn < number]

    def _apply_to_round(self, event: Event, fields: dict[str, Any]) -> None:
        if event.name == "RoundOpened":
            opened = event.block, fields["deadline"], fields["basis"], tuple(map(to_hex, fields["seeds"]))
            self.rounds.append(
                RoundTrail(fields["round"], self.tip, self.aggregator, *opened, list(fields["selected"]))
            )
            for node in fields["selected"]:
                if node < len(self.nodes):
                    self.nodes[node].selections.append(fields["round"])
        self.rounds[-1].transactions[event.transaction] = None
        round = self.rounds[fields["round"] - 1]
        match event.name:
            case "Committed":
                round.committed[fields["node"]] = fields["root"]
            case "RoundFinalised":
                round.encoded_entries = fields["entries"]
                round.finalised_at, round.outcome = event.block, from_struct(Outcome, fields["outcome"])
                round.finalised_in = event.transaction
                self.line.append(round)
                for node in round.nodes(Part.INCLUDED, Part.EXCLUDED):
                    self.nodes[node].turns.append(round.number)
                    self.nodes[node].standing_turns.append(round.number)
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
            case "Charged":
                node.charges.append((to_checksum_address(fields["auditor"]), to_hex(fields["traceHash"])))
            case "Penalised":
                node.penalties.append(Penalty(fields["round"], named(Offence, fields["offence"]), event.transaction))
            case "Voted":
                node.penalties[-1].ballots[to_checksum_address(fields["auditor"])] = named(Ballot, fields["ballot"])
            case "Appealed":
                node.penalties[-1].appeal, node.penalties[-1].ballots = fields["grounds"], {}
            case "CaseMoved":
                node.penalties[-1].stage = named(Stage, fields["stage"])
            case "Withdrawn":
                node.withdrawn_stake += fields["stake"]
                node.withdrawn_reward += fields["reward"]
