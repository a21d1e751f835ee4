"""The contract's enums and structs, and how the agreement and a round's record become them."""

import struct
from collections.abc import Sequence
from decimal import Decimal
from enum import StrEnum
from typing import Any, NamedTuple, Self, TypeVar

from eth_abi import encode
from eth_utils.crypto import keccak

from fedledger.config.schema import Terms
from fedledger.crypto import merkle
from fedledger.crypto.seeds import derive
from fedledger.protocol.agreement import Agreement, Policy
from fedledger.protocol.document import Document, Hash, from_hex, to_hex
from fedledger.protocol.round_record import Abstentions, Entry, Evidence, EvidenceKind, Kernel

FULL_REPUTATION = 10_000

Named = TypeVar("Named", bound=StrEnum)


class Status(StrEnum):
    """A node's standing, as the contract's enum."""

    UNKNOWN = "unknown"
    ADMITTED = "admitted"
    ACTIVE = "active"
    SUSPENDED = "suspended"
    BANNED = "banned"
    LEFT = "left"


class StakeState(StrEnum):
    """Where a stake or a bond is."""

    OUTSIDE = "outside"
    STAKED = "staked"
    ESCROW = "escrow"
    POOL = "pool"


class CaseStatus(StrEnum):
    """How far a penalty has come."""

    NONE = "none"
    OPEN = "open"
    CONFIRMED = "confirmed"
    UPHELD = "upheld"
    FORFEITED = "forfeited"
    REJECTED = "rejected"
    EXPIRED = "expired"
    UNDONE = "undone"
    READMITTED = "readmitted"
    REINSTATED = "reinstated"


class Ballot(StrEnum):
    """An auditor's vote on a penalty."""

    REJECT = "reject"
    CONFIRM = "confirm"
    FORFEIT = "forfeit"


def ordinal(member: StrEnum) -> int:
    """Returns the number that the contract has for an enum's member."""
    return list(type(member)).index(member)


def named(kind: type[Named], number: int) -> Named:
    """Returns the enum's member for the contract's number."""
    return list(kind)[number]


def wei(ether: float) -> int:
    """Converts ether to wei, with no binary rounding."""
    return int(Decimal(str(ether)) * 10**18)


class Hashes(Document):
    """The hashes by which the contract binds the agreement."""

    agreement: Hash
    config: Hash
    code: Hash
    validation: Hash
    first_model: Hash


class ChainTerms(NamedTuple):
    """The terms that the contract enforces."""

    wait_seconds: int
    round_seconds: int
    challenge_seconds: int
    nodes: int
    rounds: int
    turns: int
    epsilon: int
    kernel: int
    open_registration: bool
    penalties: bool
    auditors_close_windows: bool
    stake: int
    bond: int
    deposit: int

    @classmethod
    def of(cls, agreement: Agreement) -> Self:
        """Returns the contract's terms for an agreement."""
        budget = agreement.budget
        return cls(
            turns=budget.turns if budget else 2**16 - 1,
            epsilon=budget.spent(budget.turns) if budget else 0,
            kernel=agreement.kernel,
            auditors_close_windows=agreement.auditors_close_windows,
            rounds=agreement.terms.rounds,
            **cls.stated_in(agreement.terms),
        )

    def agrees_with(self, agreement: Agreement) -> bool:
        """Whether these are an agreement's terms. Another machine may round epsilon's last millionth the other way."""
        expected = self.of(agreement)
        return abs(self.epsilon - expected.epsilon) <= 1 and self._replace(epsilon=0) == expected._replace(epsilon=0)

    @staticmethod
    def stated_in(terms: Terms) -> dict[str, Any]:
        """The fields that a config gives by itself, but for the rounds, which an extension changes without it."""
        money = terms.money
        return {
            "wait_seconds": money.wait_seconds,
            "round_seconds": terms.deadline_seconds,
            "challenge_seconds": money.challenge_seconds,
            "nodes": terms.nodes,
            "open_registration": terms.open_registration,
            "penalties": terms.capabilities.allows_penalties,
            "stake": wei(money.stake),
            "bond": wei(money.bond),
            "deposit": wei(money.deposit),
        }


class ChainAmendment(Document):
    """What an amendment changes on chain: the contract's `Amendment` struct. An extension has no hashes."""

    config: Hash
    code: Hash
    validation: Hash
    round_seconds: int
    nodes: int
    rounds: int
    kernel: Kernel


class Member(NamedTuple):
    """The contract's record of one node."""

    address: str
    status: int
    reputation: int
    last_round: int
    turns: int
    points: int


class Outcome(Document):
    """What the chain holds of a finalised round."""

    round: int
    kernel: Kernel
    parameter: int
    epsilon: int
    aggregate_root: Hash
    model_hash: Hash
    record_hash: Hash
    evidence_root: Hash


def as_struct(document: Hashes | ChainAmendment | Policy | Outcome | Entry) -> tuple[Any, ...]:
    """Returns a document's fields as the ABI takes them."""
    return tuple(from_hex(value) if isinstance(value, str) else int(value) for _, value in document)


def from_struct(kind: type[Document], fields: dict[str, Any]) -> Any:
    """Builds a document from a struct that has the same fields in the same order."""
    values = (to_hex(value) if isinstance(value, bytes) else value for value in fields.values())
    return kind(**dict(zip(kind.model_fields, values, strict=True)))


def evidence_struct(evidence: Evidence) -> tuple[Any, ...]:
    """Returns a piece of evidence as the ABI takes it."""
    return ordinal(evidence.test), evidence.node, evidence.other, evidence.score, from_hex(evidence.sketches)


def evidence_from(fields: dict[str, Any]) -> Evidence:
    """Reads a piece of evidence from an event."""
    evidence: Evidence = from_struct(Evidence, fields | {"test": named(EvidenceKind, fields["test"])})
    return evidence


def packed(entries: list[Entry]) -> bytes:
    """Encodes entries as `finalisePacked` takes them."""
    return b"".join(struct.pack(">IBHI32s", *as_struct(entry)) for entry in entries)


def compact(signature: bytes) -> tuple[bytes, bytes]:
    """Returns a signature in ERC-2098's compact form."""
    return signature[:32], (int.from_bytes(signature[32:64]) | (signature[64] - 27) << 255).to_bytes(32)


class RoundData(NamedTuple):
    """All that a round's digest binds, which a fraud proof must supply."""

    previous_model: str
    outcome: Outcome
    entries: list[Entry]

    @property
    def struct(self) -> tuple[Any, ...]:
        """Itself, as the ABI takes it."""
        return from_hex(self.previous_model), as_struct(self.outcome), list(map(as_struct, self.entries))

    @property
    def digest(self) -> bytes:
        """The hash that the contract stores for the round."""
        outcome = "(uint16,uint8,uint16,uint32,bytes32,bytes32,bytes32,bytes32)"
        entry = "(uint32,uint8,uint16,uint32,bytes32)"
        return keccak(encode(["bytes32", outcome, f"{entry}[]"], self.struct))


class SealedEvidence:
    """A private round's evidence, and its counts of abstentions, behind one salted root."""

    def __init__(self, round: int, salt: str, items: list[Evidence], abstentions: Sequence[Abstentions] = ()) -> None:
        self.items = items
        self.abstentions = abstentions
        self._round = round
        contents = [encode(["(uint8,uint32,uint32,int32,bytes)"], [evidence_struct(item)]) for item in items]
        for count in abstentions:
            contents.append(encode(["uint32", "uint16", "uint16"], [count.node, count.abstained, count.turns]))
        # The last leaf is salt alone, so that the root does not show whether there is any evidence.
        contents.append(b"")
        self._salts = [derive(from_hex(salt), index) for index in range(len(contents))]
        self._leaves = [merkle.leaf(index, self._salts[index], content) for index, content in enumerate(contents)]

    @property
    def root(self) -> str:
        """The Merkle root that goes on chain."""
        return to_hex(merkle.root(self._leaves))

    def opening(self, index: int) -> tuple[Any, ...]:
        """One of `items` with its Merkle proof, as `reveal` takes it."""
        item = evidence_struct(self.items[index])
        return self._round, index, self._salts[index], item, merkle.proof(self._leaves, index)

    def abstentions_opening(self, index: int) -> tuple[Any, ...]:
        """One of `abstentions` with its Merkle proof, as `withholdPay` takes it."""
        count, leaf = self.abstentions[index], len(self.items) + index
        return leaf, self._salts[leaf], count.node, count.abstained, count.turns, merkle.proof(self._leaves, leaf)
