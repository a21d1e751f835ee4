"""The evidence that goes to the contract between rounds, in transactions of its own.

The contract refuses it where no penalty follows: the node is suspended already, or has withdrawn.
"""

from functools import cache, partial

from eth_account.signers.local import LocalAccount

from fedledger.aggregator.step import Step
from fedledger.answer import Answer
from fedledger.contracts.archive import Archive
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Place, SealedEvidence, Status, compact

_NO_PENALTY = ("NoPenaltyFollows",)
_PER_TRANSACTION = 100


def report_conflicts(trail: Trail, key: LocalAccount, conflicts: dict[int, tuple[Answer, Answer]]) -> None:
    """Empties `conflicts`, which holds two answers to one round by each of some nodes."""
    while conflicts and not trail.open_round:
        node, both = conflicts.popitem()
        roots, signatures = [it.root for it in both], [compact(it.signature) for it in both]
        trail.attempt(key, "reportConflict", both[0].slot.round, node, roots, signatures, refusals=_NO_PENALTY)


def sealed_evidence(archive: Archive, step: Step, round: int) -> SealedEvidence:
    """All that lies behind a private round's evidence root."""
    workings = archive.workings(round)
    return SealedEvidence(round, workings.salt, step.evidence(workings.measurements), workings.abstentions)


def reveal_streaks(archive: Archive, key: LocalAccount, step: Step) -> None:
    """Opens the sealed evidence against each node that the last private round brings to a penalty."""
    trail = archive.trail
    sealed = cache(partial(sealed_evidence, archive, step))
    for evidence in sealed(trail.tip).items:
        for node in (trail.nodes[index] for index in evidence.accused):
            if node.place is not Place.STAKED:
                continue
            turns = node.turns_since_penalty(trail.tip)
            streak = step.streak(node.index, evidence.test.offence, turns, lambda turn: sealed(turn).items)
            # A refused transaction is seen by the chain's node, so none is sent for a case that was decided already.
            if streak and not any(penalty.round >= streak[0][0] for penalty in node.penalties):
                openings = [sealed(turn).opening(place) for turn, place in streak]
                trail.attempt(key, "reveal", node.index, openings, refusals=_NO_PENALTY)


def withhold_pay(archive: Archive, key: LocalAccount, step: Step) -> None:
    """Once a private run has finished, opens each node's count of abstentions, so that those turns earn nothing."""
    trail = archive.trail
    if not (trail.finished and trail.tip and archive.agreement.mechanism and archive.workings(trail.tip).abstentions):
        return
    sealed = sealed_evidence(archive, step, trail.tip)
    openings = [
        sealed.abstentions_opening(place)
        for place, count in enumerate(sealed.abstentions)
        if trail.nodes[count.node].pay_withheld_at != trail.tip and trail.nodes[count.node].status is not Status.BANNED
    ]
    for first in range(0, len(openings), _PER_TRANSACTION):
        batch = openings[first : first + _PER_TRANSACTION]
        trail.attempt(key, "withholdPay", batch, refusals=["NothingToWithhold", "WrongPhase", "VoidScoresRemain"])
