"""Amendments on chain: proposing, answering and adopting one, and stopping a run."""

from eth_account.signers.local import LocalAccount

from fedledger.config.schema import MAX_ROUNDS
from fedledger.contracts.abi_types import ChainAmendment, Status, as_struct
from fedledger.contracts.federation import Reverted
from fedledger.contracts.indexer import AmendmentState
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.membership import require_owner
from fedledger.contracts.selection import consenting, is_public
from fedledger.errors import BadInput, Failure
from fedledger.protocol.document import from_hex


def propose(
    ledger: Ledger, owner: LocalAccount, changes: ChainAmendment, funding: int, grid: str | None, answer_seconds: int
) -> AmendmentState:
    """Proposes an amendment in the place of any other. If it is the one proposed already, its answers are kept."""
    require_owner(ledger, owner)
    earlier = ledger.proposal
    if earlier and (earlier.changes, earlier.funding) == (changes, funding):
        return earlier
    _require_possible(ledger, changes.rounds)
    arguments = as_struct(changes), answer_seconds, from_hex(grid or "")
    try:
        ledger.federation.send(owner, "propose", *arguments, value=funding)
    except Reverted as refusal:
        if refusal.error != "FundingReclaimed":
            raise
        raise Failure(
            "the run ended with its rewards unearned, and they went back to the owner; open it again with "
            "`fedledger extend --rewards`, and amend it after that"
        ) from None
    return _proposed(ledger)


def extend(ledger: Ledger, owner: LocalAccount, more: int, rewards: int) -> AmendmentState:
    """Proposes that a finished run go on for `more` rounds, with `rewards` in wei as their pool."""
    require_owner(ledger, owner)
    if ledger.terms.epsilon:
        raise BadInput("this run's noise was set for its agreed rounds, so more would break its epsilon")
    if not ledger.finished or (ledger.proposal and ledger.proposal.is_extension):
        raise Failure("the run has not finished, or is extended already; extend it once it has, or use `amend`")
    _require_possible(ledger, ledger.trained_rounds + more)
    ledger.federation.send(owner, "extend", more, value=rewards)
    return _proposed(ledger)


def cancel(ledger: Ledger, owner: LocalAccount) -> None:
    """Withdraws the proposed amendment. The owner can then collect its funding."""
    require_owner(ledger, owner)
    if ledger.proposal is None:
        raise Failure("no amendment is proposed, and one that was adopted can only be changed by another")
    ledger.federation.send(owner, "cancelAmendment")
    ledger.refresh()


def stop(ledger: Ledger, owner: LocalAccount) -> None:
    """Ends the run after its open round, or now if none is open. A run that has finished is left as it is."""
    require_owner(ledger, owner)
    if ledger.finished and ledger.proposal:
        cancel(ledger, owner)
    if not ledger.finished and not (ledger.stopped and ledger.open_round and ledger.proposal is None):
        ledger.attempt(owner, "stop", refusals=["WrongPhase"])


def answerable(ledger: Ledger, id: str) -> AmendmentState:
    """The amendment with this hash, which must be the one that is proposed or the one in force."""
    wanted = "0x" + id.strip().lower().removeprefix("0x")
    current = [amendment for amendment in (ledger.proposal, *ledger.amendments[-1:]) if amendment]
    for amendment in current:
        if amendment.id == wanted:
            return amendment
    cause = "was withdrawn or replaced" if wanted in ledger.proposals else "is not the whole hash of any amendment here"
    raise BadInput(f"{id} {cause}; `fedledger amendment` shows the current one")


def answer(ledger: Ledger, key: LocalAccount, amendment: AmendmentState, accepts: bool) -> None:
    """Signs a party's answer. It sends nothing if that answer stands already."""
    if key.address not in (amendment.accepted if accepts else amendment.declined):
        ledger.federation.send(key, "answer", from_hex(amendment.id), accepts)
        ledger.refresh()


def needs_aggregator(ledger: Ledger, amendment: AmendmentState) -> bool:
    """Whether the aggregator's operator must accept: not for an extension, nor under `run`, where it is the owner."""
    return is_public(ledger) and not amendment.is_extension


def unanswered(ledger: Ledger, amendment: AmendmentState) -> list[int]:
    """The active nodes that have neither accepted nor declined."""
    answered = amendment.accepted.keys() | amendment.declined
    return [node.index for node in ledger.nodes if node.status is Status.ACTIVE and node.address not in answered]


def lacking(ledger: Ledger, proposal: AmendmentState) -> str | None:
    """What the contract still needs before it lets the aggregator adopt a proposal, in words, or None."""
    if proposal.changes.rounds <= ledger.trained_rounds or (ledger.finished and ledger.terms.epsilon):
        return "it has lapsed, since no round is left for it"
    active = [node.address for node in ledger.nodes if node.status is Status.ACTIVE]
    groups = (
        {"active nodes": active} if proposal.is_extension else {"active nodes": active, "auditors": ledger.auditors}
    )
    for name, parties in groups.items():
        accepting = sum(party in proposal.accepted for party in parties)
        if 2 * accepting <= len(parties):
            return f"{accepting} of {len(parties)} {name} have accepted, and more than half must"
    if not proposal.is_extension and 2 * len(consenting(ledger, ledger.block)) <= len(active):
        return "most nodes have not accepted the present officials; each does so with --accept-auditors"
    return None


def may_reopen(ledger: Ledger, address: str) -> bool:
    """Whether a party should stay although the run has finished, since a proposal may yet open it again.

    It stays for one that it has not declined: while there is time to answer, and after that if most have accepted.
    """
    proposal = ledger.proposal
    if proposal is None or address in proposal.declined or proposal.changes.rounds <= ledger.trained_rounds:
        return False
    if ledger.terms.epsilon:
        return False
    return lacking(ledger, proposal) is None or ledger.federation.connection.now() < proposal.answer_by


def _proposed(ledger: Ledger) -> AmendmentState:
    ledger.refresh()
    return list(ledger.proposals.values())[-1]


def _require_possible(ledger: Ledger, rounds: int) -> None:
    more = rounds - ledger.trained_rounds
    if ledger.terms.epsilon and ledger.finished:
        raise BadInput("this private run has finished, and opening it again would break its epsilon")
    if more <= 0:
        raise BadInput(
            f"rounds: {ledger.trained_rounds} have been trained, and an amendment cannot reach back; set rounds to the "
            "number that the whole run should have, or end the run with `fedledger stop`"
        )
    if len(ledger.rounds) + more > MAX_ROUNDS:
        raise BadInput(f"a run has at most {MAX_ROUNDS} rounds; start a new one with start_from")
    if not any(node.status is Status.ACTIVE for node in ledger.nodes):
        raise Failure("no node is active, so nobody could accept; admit or readmit nodes, and go on once they join")
