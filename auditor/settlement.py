"""An auditor's votes on penalties, and its approval of the rounds that it has replayed."""

from collections.abc import Collection

from eth_account.signers.local import LocalAccount

from fedledger.auditor.verdict import Verdict
from fedledger.contracts import access
from fedledger.contracts.abi_types import Ballot, CaseStatus, StakeState, ordinal
from fedledger.contracts.indexer import Penalty, RoundState
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.membership import conclude, undo_void_rounds
from fedledger.errors import BadInput, Failure
from fedledger.protocol.versions import require_current


def settle(ledger: Ledger, key: LocalAccount, verdict: Verdict, forfeit: Collection[int] = ()) -> dict[int, Ballot]:
    """Confirms penalties whose rounds all replayed, rejects those that rest on a faulty round, and leaves the rest.

    `forfeit` names nodes whose stake this auditor deliberately votes to take. Returns the ballots cast, by node.
    """
    require_current(ledger.federation.protocol, "voting on it")
    ledger.refresh()
    ledger.require_auditor(key.address)
    undo_void_rounds(ledger, key)
    if key.address in ledger.signed_off and not ledger.finished:
        ledger.federation.send(key, "setWatching", True)
    waiting = {node.index: node.penalties[-1] for node in ledger.nodes if node.place is StakeState.ESCROW}
    unknown = sorted(set(forfeit) - waiting.keys())
    if unknown:
        raise BadInput(f"node {unknown[0]} has no stake in escrow; `fedledger audit nodes` shows who has")
    if verdict.lacking:
        raise Failure(f"no vote without a whole replay: {verdict.lacking}")
    for node in forfeit:
        if _ballot(waiting[node], verdict, deliberate=True) is not Ballot.FORFEIT:
            raise Failure(f"not every round of the case against node {node} was replayed, so its stake is not taken")
    cast = {}
    for node, penalty in waiting.items():
        earlier = penalty.ballots.get(key.address)
        ballot = _ballot(penalty, verdict, deliberate=node in forfeit or earlier is Ballot.FORFEIT)
        if ballot is not None and ballot is not earlier:
            ledger.attempt(key, "vote", node, penalty.round, ordinal(ballot), refusals=["TooLate", "NoSuchCase"])
            if penalty.ballots.get(key.address) is ballot:
                cast[node] = ballot
    approvable = _last_approvable(ledger, key.address, verdict)
    if approvable > ledger.approvals[key.address]:
        ledger.federation.send(key, "approve", approvable)
    ledger.refresh()
    for node, penalty in waiting.items():
        if penalty.stage is CaseStatus.CONFIRMED:
            conclude(ledger, key, node)
    return cast


def _ballot(penalty: Penalty, verdict: Verdict, deliberate: bool) -> Ballot | None:
    if all(map(verdict.replayed, {penalty.round, *penalty.grounds})):
        return Ballot.FORFEIT if deliberate else Ballot.CONFIRM
    if verdict.fault and (verdict.fault.of_a_round or verdict.fault.blameless) and verdict.fault.round <= penalty.round:
        return Ballot.REJECT
    return None


def _last_approvable(ledger: Ledger, auditor: str, verdict: Verdict) -> int:
    """The last replayed round, short of any that was not replayed and that this auditor could still object to."""
    unreplayed, last = set(verdict.unreplayed), 0
    for round in ledger.line:
        if round.number > verdict.last_round:
            break
        if round.number not in unreplayed:
            last = round.number
        elif _may_object(ledger, auditor, round):
            break
    return last


def _may_object(ledger: Ledger, auditor: str, round: RoundState) -> bool:
    judged = access.judges(ledger, auditor, round) and round.number > ledger.approvals[auditor]
    return judged and bool(ledger.federation.read("challengeable", round.number))
