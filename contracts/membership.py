"""Coming and going: roles, consent, cases and appeals. Each step can be asked for twice."""

from eth_account.signers.local import LocalAccount
from eth_typing import ChecksumAddress

from fedledger.config import MAX_ROUNDS
from fedledger.contracts.federation import Federation, Reverted
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Place, Stage, Status
from fedledger.errors import BadInput, Failure, Unreachable
from fedledger.protocol import require_current

UNSETTLED = (Stage.OPEN, Stage.CONFIRMED, Stage.UPHELD)


def admit_node(trail: Trail, owner: LocalAccount, address: ChecksumAddress) -> int:
    federation, node = trail.federation, trail.node_at.get(address)
    _require_owner(trail, owner)
    if node is None:
        if len(trail.nodes) == federation.terms.nodes:
            raise BadInput(f"all {len(trail.nodes)} agreed nodes are admitted, so there is no place for {address}")
        federation.admit(owner, [address])
    elif (node.status, node.place) == (Status.LEFT, Place.OUTSIDE) or (
        node.status is Status.SUSPENDED and node.penalties[-1].stage is Stage.UPHELD
    ):
        federation.send(owner, "readmit", node.index)
    elif node.status not in (Status.ADMITTED, Status.ACTIVE):
        raise Failure(
            f"node {node.index} is {node.status}; it can be readmitted once it has withdrawn, or its case is upheld"
        )
    trail.refresh()
    node = trail.node_at[address]
    federation.connection.fund(
        owner, address, federation.terms.deposit + (node.place is not Place.STAKED) * federation.terms.stake
    )
    return node.index


def seat_auditor(trail: Trail, owner: LocalAccount, address: ChecksumAddress, replacing: str | None) -> None:
    _require_owner(trail, owner)
    if address not in trail.auditors:
        if replacing and replacing not in trail.auditors:
            raise BadInput(f"{replacing} is no auditor; the auditors are {', '.join(trail.auditors)}")
        trail.federation.send(
            owner, "seatAuditor", trail.auditors.index(replacing) if replacing else len(trail.auditors), address
        )
        trail.refresh()
    fund_official(trail.federation, owner, address)


def replace_aggregator(trail: Trail, owner: LocalAccount, address: ChecksumAddress) -> None:
    _require_owner(trail, owner)
    if address != trail.aggregator:
        trail.federation.send(owner, "replaceAggregator", address)
        trail.refresh()
    fund_official(trail.federation, owner, address)


def extend(trail: Trail, owner: LocalAccount, more: int, rewards: int) -> None:
    _require_owner(trail, owner)
    if trail.federation.terms.epsilon:
        raise BadInput("this run's noise was set for its agreed rounds, so more would break its epsilon")
    if not trail.finished:
        raise Failure("the run has not finished, or is extended already; extend it once it has")
    if len(trail.rounds) + more > MAX_ROUNDS:
        raise BadInput(f"a run has at most {MAX_ROUNDS} rounds; start a new one with start_from")
    if not any(node.status is Status.ACTIVE for node in trail.nodes):
        raise Failure("no node is active, so nobody could train or earn; readmit the nodes, and extend once they join")
    trail.federation.send(owner, "extend", more, value=rewards)
    trail.refresh()


def fund_official(federation: Federation, owner: LocalAccount, address: ChecksumAddress) -> None:
    federation.connection.fund(owner, address, federation.terms.bond + federation.terms.deposit)


def accept_officials(trail: Trail, key: LocalAccount) -> None:
    """A node's or the aggregator's consent to the aggregator and auditors that `trail` shows, and to no later ones."""
    trail.federation.send(key, "acceptAuditors", trail.appointment)
    trail.refresh()


def undo_void_rounds(trail: Trail, key: LocalAccount) -> None:
    """Takes back the points and penalties of void rounds. Anyone may, so every party does before it needs it done."""
    while trail.saved_scores and trail.saved_scores[-1].round > trail.tip:
        saved = trail.saved_scores[-1]
        arguments = saved.previous, saved.previous_round, saved.scores
        trail.attempt(key, "restoreScores", *arguments, refusals=["NotTheSavedScores"])
        if trail.saved_scores[-1:] == [saved]:
            raise Unreachable("the contract has changed in a block that is not confirmed yet")
    for node in trail.nodes:
        if node.penalties and node.penalties[-1].stage in UNSETTLED and trail.rounds[node.penalties[-1].round - 1].void:
            conclude(trail, key, node.index)


def conclude(trail: Trail, key: LocalAccount, node: int) -> None:
    """Ends a node's case if its time has come. If not, nothing is sent."""
    trail.attempt(key, "conclude", node, refusals=["StillWaiting", "NoSuchCase"])


def appeal(trail: Trail, key: LocalAccount, grounds: str) -> None:
    node = trail.node_at.get(key.address)
    if node is None or node.place is not Place.ESCROW or node.penalties[-1].appeal is not None:
        raise Failure("only a node whose stake is in escrow can appeal, and only once; see `fedledger audit nodes`")
    try:
        trail.federation.send(key, "appeal", grounds)
    except Reverted as refusal:
        if refusal.error != "TooLate":
            raise
        raise Failure("the time to appeal has run out; `fedledger withdraw` ends the case") from None


def _require_owner(trail: Trail, key: LocalAccount) -> None:
    require_current(trail.federation.protocol, "changing its members or its rounds")
    if key.address != trail.federation.owner:
        raise BadInput(f"{key.address} is not this federation's owner; use the key of {trail.federation.owner}")
