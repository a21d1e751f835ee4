"""An auditor's votes on penalties, and its approval of the rounds that it has replayed."""

from collections.abc import Collection

from eth_account.signers.local import LocalAccount

from fedledger.auditor.verdict import Verdict
from fedledger.contracts.membership import conclude, undo_void_penalties
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Ballot, Place, Stage
from fedledger.errors import BadInput


def settle(trail: Trail, key: LocalAccount, verdict: Verdict, forfeit: Collection[int] = ()) -> dict[int, Ballot]:
    """Confirms penalties whose rounds replayed, and rejects those that rest on a round that did not.

    `forfeit` names nodes whose stake this auditor deliberately votes to take. Gives the ballots cast, by node.
    """
    trail.refresh()
    trail.require_auditor(key.address)
    undo_void_penalties(trail, key)
    waiting = {node.index: node.penalties[-1] for node in trail.nodes if node.place is Place.ESCROW}
    if unknown := sorted(set(forfeit) - waiting.keys()):
        raise BadInput(f"node {unknown[0]} has no stake in escrow; `fedledger audit nodes` shows who has")
    verdict.require_whole("vote")
    broken = verdict.fault is not None and verdict.fault.of_a_round
    cast = {}
    for node, penalty in waiting.items():
        if penalty.round <= verdict.last_round:
            deliberate = node in forfeit or penalty.ballots.get(key.address) is Ballot.FORFEIT
            ballot = Ballot.FORFEIT if deliberate else Ballot.CONFIRM
        elif broken:
            ballot = Ballot.REJECT
        else:
            continue
        if penalty.ballots.get(key.address) is not ballot:
            trail.federation.vote(key, node, penalty.round, ballot)
            cast[node] = ballot
    if verdict.last_round > trail.approvals[key.address]:
        trail.federation.send(key, "approve", verdict.last_round)
    trail.refresh()
    for node, penalty in waiting.items():
        if penalty.stage is Stage.CONFIRMED:
            conclude(trail, key, node)
    return cast
