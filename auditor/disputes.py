"""Takes a faulty round to the contract: by a proof where there is one, and else by an auditor's vote."""

import logging
from dataclasses import dataclass
from typing import Literal

from eth_account.signers.local import LocalAccount
from pydantic import ValidationError

from fedledger.auditor.proofs import Proof, find_proof
from fedledger.auditor.verdict import Fault
from fedledger.contracts.archive import Archive
from fedledger.contracts.federation import MAX_CALLDATA_BYTES, Reverted, calldata
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.membership import undo_void_rounds
from fedledger.contracts.replies import RpcError
from fedledger.contracts.submission import NotSent
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Place, compact
from fedledger.errors import BadInput, Denied, Failure, Malformed, NotServed
from fedledger.protocol import require_current
from fedledger.receipts import Receipts
from fedledger.record import Part
from fedledger.store import NotStored

log = logging.getLogger(__name__)


class TooLate(Failure):
    """The round is void already, or its challenge window has closed."""


@dataclass(frozen=True)
class Dispute:
    """What came of one objection to a round."""

    round: int
    by: Literal["proof", "auditors"]
    overturned: bool
    gas: int

    def __str__(self) -> str:
        if self.by == "proof":
            return f"Round {self.round} is overturned by a proof that the contract checked, in {self.gas} gas"
        if self.overturned:
            return f"Round {self.round} is overturned by a majority of the auditors"
        return f"Voted to overturn round {self.round}; that takes a majority of the auditors"


def object_to(archive: Archive, key: LocalAccount, fault: Fault) -> Dispute:
    """Objects to a round for a fault that the caller's own replay found. Only the aggregator's own costs its bond."""
    if fault.of_a_round:
        return dispute(archive, key, fault.round)
    return report_unavailable(archive.trail, key, fault.round)


def dispute(archive: Archive, key: LocalAccount, number: int) -> Dispute:
    """Proves a fault of the aggregator to the contract where it can, and otherwise votes."""
    trail, round = archive.trail, _challengeable(archive.trail, number)
    try:
        proof = find_proof(archive, round)
        if proof and _convinces(trail, round, proof):
            return _prove(trail, key, round, proof)
    except (Malformed, NotStored, NotServed, Denied, ValidationError, NotSent, RpcError) as error:
        log.warning("round %d: no proof can be given, so the auditors must vote: %s", number, error)
    return impeach(trail, key, number)


def report_unavailable(trail: Trail, key: LocalAccount, number: int) -> Dispute:
    """Votes to overturn a round, as one whose files did not arrive. The aggregator keeps its bond."""
    _challengeable(trail, number)
    trail.require_auditor(key.address)
    return _outcome(trail, key, number, "auditors", trail.federation.send(key, "reportUnavailable", number)["gasUsed"])


def impeach(trail: Trail, key: LocalAccount, number: int) -> Dispute:
    """Votes to overturn a round and take the bond. The bond can still be taken once the round is void."""
    require_current(trail.federation.protocol, "disputing it")
    round, gas = trail.finalised(number), 0
    if not round.void or trail.bonds[round.aggregator] is not Place.STAKED:
        _challengeable(trail, number)
    if key.address not in trail.approvals:
        raise BadInput(f"no proof shows this fault, and {key.address} is no auditor; use an auditor's keystore")
    if key.address not in round.impeached_by:
        gas = trail.federation.send(key, "impeach", number)["gasUsed"]
    return _outcome(trail, key, number, "auditors", gas)


def dispute_with_receipt(trail: Trail, key: LocalAccount, number: int, receipts: Receipts) -> Dispute:
    round, node, (root, signature) = _challengeable(trail, number), trail.node_at[key.address], receipts.get(number)
    if node.index in round.commitments and node.index not in round.nodes(Part.MISSING):
        raise Failure(f"round {number} records node {node.index}'s answer, so its receipt proves no fault")
    proof = Proof("receiptIgnored", (node.index, root, compact(signature)))
    if not _convinces(trail, round, proof):
        raise Failure(f"the contract would not take this receipt against round {number}, so no deposit was risked")
    return _prove(trail, key, round, proof)


def _challengeable(trail: Trail, number: int) -> RoundTrail:
    require_current(trail.federation.protocol, "disputing it")
    round = trail.finalised(number)
    if round.void:
        raise TooLate(f"round {number} is overturned already")
    if not trail.federation.read("challengeable", number):
        raise TooLate(f"round {number} can no longer be challenged")
    return round


def _convinces(trail: Trail, round: RoundTrail, proof: Proof) -> bool:
    data = trail.data(round)
    record = trail.federation.address, round.aggregator, data.digest
    size = len(calldata(proof.function, [record, data.struct, *proof.arguments]))
    if size > MAX_CALLDATA_BYTES and not trail.federation.connection.embedded:
        log.warning("round %d: its proof takes %d bytes, more than a transaction may hold", round.number, size)
        return False
    try:
        return trail.federation.judge(proof.function, record, data.struct, *proof.arguments)
    except Reverted as refusal:
        log.warning("round %d: %s", round.number, refusal)
        return False


def _prove(trail: Trail, key: LocalAccount, round: RoundTrail, proof: Proof) -> Dispute:
    receipt = trail.federation.challenge(key, round.number, proof.function, trail.data(round).struct, *proof.arguments)
    return _outcome(trail, key, round.number, "proof", receipt["gasUsed"])


def _outcome(trail: Trail, key: LocalAccount, number: int, by: Literal["proof", "auditors"], gas: int) -> Dispute:
    trail.refresh()
    undo_void_rounds(trail, key)
    return Dispute(number, by, trail.rounds[number - 1].void, gas)
