"""The evidence that goes to the contract between rounds, in transactions of its own.

The contract refuses it where no penalty follows: the node is suspended already, or has withdrawn.
"""

from functools import cache

from eth_account.signers.local import LocalAccount

from fedledger.aggregator.step import Step
from fedledger.answer import Answer
from fedledger.contracts.archive import Archive
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import SealedEvidence, compact


def report_conflicts(trail: Trail, key: LocalAccount, conflicts: dict[int, tuple[Answer, Answer]]) -> None:
    """Empties `conflicts`, which holds two answers to one round by each of some nodes."""
    while conflicts and not trail.open_round:
        node, both = conflicts.popitem()
        roots, signatures = [it.root for it in both], [compact(it.signature) for it in both]
        trail.attempt(key, "reportConflict", both[0].slot.round, node, roots, signatures)


def reveal_streaks(archive: Archive, key: LocalAccount, step: Step) -> None:
    """Opens the sealed evidence against each node that the last private round brings to a penalty."""
    trail = archive.trail

    @cache
    def sealed(turn: int) -> SealedEvidence:
        workings = archive.workings(turn)
        return SealedEvidence(turn, workings.salt, step.evidence(workings.measurements))

    for evidence in sealed(trail.tip).items:
        for node in (trail.nodes[index] for index in evidence.accused):
            since = node.penalties[-1].round if node.penalties else 0
            turns = [turn for turn in node.standing_turns if turn > since]
            if streak := step.streak(node.index, evidence.test.offence, turns, lambda turn: sealed(turn).items):
                trail.attempt(key, "reveal", [sealed(turn).opening(place) for turn, place in streak])
