"""The evidence that goes to the contract between rounds, in transactions of its own.

The contract refuses it where no penalty follows: the node is suspended already, or has withdrawn.
"""

from collections.abc import Callable
from functools import cache

from eth_account.signers.local import LocalAccount

from fedledger.aggregator.round_computation import RoundComputation
from fedledger.contracts.abi_types import SealedEvidence, StakeState, Status, compact
from fedledger.contracts.indexer import NodeState
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.protocol.agreement import Policy
from fedledger.protocol.round_record import Evidence, Offence
from fedledger.protocol.submission import Submission

_NO_PENALTY = ("NoPenaltyFollows",)
_PER_TRANSACTION = 100


def report_conflicts(ledger: Ledger, key: LocalAccount, conflicts: dict[int, tuple[Submission, Submission]]) -> None:
    """Proves to the contract that nodes signed two submissions for one round, and empties `conflicts`."""
    while conflicts and not ledger.open_round:
        node, both = conflicts.popitem()
        roots, signatures = (
            [submission.root for submission in both],
            [compact(submission.signature) for submission in both],
        )
        ledger.attempt(key, "reportConflict", both[0].slot.round, node, roots, signatures, refusals=_NO_PENALTY)


def sealed_evidence(verified_store: VerifiedStore, computation: RoundComputation, round: int) -> SealedEvidence:
    """Returns all that lies behind a private round's evidence root. `computation` is that round's."""
    private_record = verified_store.private_record(round)
    evidence = computation.evidence(private_record.measurements)
    return SealedEvidence(round, private_record.salt, evidence, private_record.abstentions)


def find_streak(
    policy: Policy, node: NodeState, offence: Offence, through: int, evidence: Callable[[int], list[Evidence]]
) -> list[tuple[int, int]]:
    """Applies the streak rule: sealed evidence is opened only if it names a node in each of its last few turns.

    Turns count from its last penalty, through a round. Returns the round and place of each piece, or nothing.
    """
    needed = policy.strikes(offence)
    turns = node.turns_since_penalty(through)[-needed:]
    if len(turns) < needed:
        return []
    streak = []
    for turn in reversed(turns):
        places = [
            place
            for place, piece in enumerate(evidence(turn))
            if piece.test.offence is offence and node.index in piece.accused
        ]
        if not places:
            return []
        streak.append((turn, places[0]))
    return streak[::-1]


def reveal_streaks(
    verified_store: VerifiedStore, key: LocalAccount, computation_at: Callable[[int], RoundComputation]
) -> None:
    """Opens the sealed evidence against each node that the last private round brings to a penalty."""
    ledger = verified_store.ledger
    policy = verified_store.agreement_at(ledger.tip).policy
    sealed = cache(lambda round: sealed_evidence(verified_store, computation_at(round), round))
    for evidence in sealed(ledger.tip).items:
        for node in (ledger.nodes[index] for index in evidence.accused):
            if node.place is not StakeState.STAKED:
                continue
            streak = find_streak(policy, node, evidence.test.offence, ledger.tip, lambda turn: sealed(turn).items)
            # A refused transaction is seen by the chain's node, so none is sent for a case that was decided already.
            if streak and not any(penalty.round >= streak[0][0] for penalty in node.penalties):
                openings = [sealed(turn).opening(place) for turn, place in streak]
                ledger.attempt(key, "reveal", node.index, openings, refusals=_NO_PENALTY)


def withhold_pay(verified_store: VerifiedStore, key: LocalAccount, computation: RoundComputation) -> None:
    """Once a private run has finished, opens each node's count of abstentions, so that those turns earn nothing.

    `computation` is that of the last round.
    """
    ledger = verified_store.ledger
    if not (ledger.finished and ledger.tip and verified_store.capabilities.conceals_contributions):
        return
    if not verified_store.private_record(ledger.tip).abstentions:
        return
    sealed = sealed_evidence(verified_store, computation, ledger.tip)
    openings = [
        sealed.abstentions_opening(place)
        for place, count in enumerate(sealed.abstentions)
        if ledger.nodes[count.node].pay_withheld_at != ledger.tip
        and ledger.nodes[count.node].status is not Status.BANNED
    ]
    for first in range(0, len(openings), _PER_TRANSACTION):
        batch = openings[first : first + _PER_TRANSACTION]
        ledger.attempt(key, "withholdPay", batch, refusals=["NothingToWithhold", "WrongPhase", "VoidScoresRemain"])
