"""Coming and going: roles, appeals and withdrawals. Each step can be asked for twice."""

from eth_account.signers.local import LocalAccount
from eth_typing import ChecksumAddress

from fedledger.config import MAX_ROUNDS
from fedledger.contracts.federation import Federation, Reverted
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Place, Stage, Status
from fedledger.errors import BadInput, Failure

UNSETTLED = (Stage.OPEN, Stage.CONFIRMED, Stage.UPHELD)


def admit_node(trail: Trail, owner: LocalAccount, address: ChecksumAddress) -> int:
    federation, node = trail.federation, trail.node_at.get(address)
    _require_owner(trail, owner)
    if node is None:
        if len(trail.nodes) == federation.terms.nodes:
            raise BadInput(f"all {len(trail.nodes)} agreed nodes are admitted, so there is no place for {address}")
        federation.admit(owner, [address])
    elif (node.status, node.place) == (Status.LEFT, Place.OUTSIDE) or Stage.UPHELD in (
        it.stage for it in node.penalties[-1:]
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
    trail.federation.send(owner, "extend", more, value=rewards)
    trail.refresh()


def fund_official(federation: Federation, owner: LocalAccount, address: ChecksumAddress) -> None:
    federation.connection.fund(owner, address, federation.terms.bond + federation.terms.deposit)


def undo_void_penalties(trail: Trail, key: LocalAccount) -> None:
    """Anyone may do this, so the aggregator and the auditors all do."""
    for node in trail.nodes:
        if node.penalties and node.penalties[-1].stage in UNSETTLED and trail.rounds[node.penalties[-1].round - 1].void:
            conclude(trail, key, node.index)


def conclude(trail: Trail, key: LocalAccount, node: int) -> None:
    """Ends a node's case if its time has come. If not, nothing is sent."""
    trail.attempt(key, "conclude", node)


def collect(trail: Trail, key: LocalAccount) -> int:
    """An aggregator's bond, once it is free, and whatever a challenger has won. Gives the amount in wei."""
    federation = trail.federation
    if trail.bonds.get(key.address) is Place.STAKED:
        try:
            federation.send(key, "reclaimBond")
        except Reverted:
            raise Failure(
                "the bond is due once the run is over and no round can be challenged; try again then"
            ) from None
    if amount := federation.read("credit", key.address):
        federation.send(key, "collect")
    return int(amount)


def appeal(trail: Trail, key: LocalAccount, grounds: str) -> None:
    node = trail.node_at.get(key.address)
    if node is None or node.place is not Place.ESCROW or node.penalties[-1].appeal is not None:
        raise Failure("only a node whose stake is in escrow can appeal, and only once; see `fedledger audit nodes`")
    trail.federation.send(key, "appeal", grounds)


def withdraw(trail: Trail, key: LocalAccount) -> tuple[int, int]:
    """Leaves the federation, and collects what is due. Gives the stake and the reward collected, in wei."""
    federation, node = trail.federation, trail.node_at[key.address]
    stake, reward, terms = node.withdrawn_stake, node.withdrawn_reward, federation.terms
    if node.place is Place.ESCROW:
        conclude(trail, key, node.index)
    if node.place is Place.ESCROW:
        raise Failure(f"node {node.index}'s stake is in escrow, until its case ends or {terms.wait_seconds} s pass")
    if node.status is Status.BANNED:
        raise Failure(f"node {node.index} is banned, and its stake was forfeited")
    if node.status is not Status.LEFT:
        federation.send(key, "resign")
    try:
        federation.send(key, "withdraw")
    except Reverted as refusal:
        if refusal.error != "NothingDueYet":
            raise
        if node.place is Place.STAKED:
            raise Failure(
                f"node {node.index} has left; its stake is due once the auditors approve its rounds, or after "
                f"{terms.wait_seconds} s; run this again then"
            ) from None
    trail.refresh()
    return node.withdrawn_stake - stake, node.withdrawn_reward - reward


def _require_owner(trail: Trail, key: LocalAccount) -> None:
    if key.address != trail.federation.owner:
        raise BadInput(f"{key.address} is not this federation's owner; use the key of {trail.federation.owner}")
