"""Coming and going: admission by the owner, and a node's withdrawal. Each step can be asked for twice."""

from eth_account.signers.local import LocalAccount
from eth_typing import ChecksumAddress

from fedledger.contracts.federation import Reverted
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Place, Stage, Status
from fedledger.errors import BadInput, Failure


def admit_node(trail: Trail, owner: LocalAccount, address: ChecksumAddress) -> int:
    federation, node = trail.federation, trail.node_at.get(address)
    _require_owner(trail, owner)
    if node is None:
        if len(trail.nodes) == federation.terms.nodes:
            raise BadInput(f"all {len(trail.nodes)} agreed nodes are admitted, so there is no place for {address}")
        federation.admit(owner, [address])
    elif node.penalties and node.penalties[-1].stage is Stage.UPHELD:
        federation.send(owner, "readmit", node.index)
    elif node.status not in (Status.ADMITTED, Status.ACTIVE):
        raise Failure(f"node {node.index} is {node.status}; only one whose case the auditors upheld can be readmitted")
    trail.refresh()
    node = trail.node_at[address]
    federation.connection.fund(owner, address, 0 if node.place is Place.STAKED else federation.terms.stake)
    return node.index


def admit_auditor(trail: Trail, owner: LocalAccount, address: ChecksumAddress) -> None:
    _require_owner(trail, owner)
    if address not in trail.auditors:
        trail.federation.send(owner, "addAuditor", address)
        trail.refresh()
    trail.federation.connection.fund(owner, address)


def withdraw(trail: Trail, key: LocalAccount) -> tuple[int, int]:
    """Leaves the federation, and collects what is due. Gives the stake and the reward collected, in wei."""
    federation, node = trail.federation, trail.node_at.get(key.address)
    if node is None:
        raise BadInput(f"{key.address} is no node of this federation; use a node's keystore")
    if node.status is Status.BANNED:
        raise Failure(f"node {node.index} is banned, and its stake was forfeited")
    stake, reward = node.withdrawn_stake, node.withdrawn_reward
    wait = f"or once {federation.terms.wait_seconds} s have passed; run this again then"
    try:
        if node.place is Place.ESCROW:
            federation.send(key, "release", node.index)
            trail.refresh()
        if node.status is not Status.LEFT:
            federation.send(key, "leave")
        federation.send(key, "withdraw")
    except Reverted as refusal:
        if refusal.error == "StillWaiting":
            raise Failure(f"node {node.index}'s stake is in escrow, until its case is closed {wait}") from None
        if refusal.error != "NothingDueYet":
            raise
        if node.place is Place.STAKED:
            raise Failure(
                f"node {node.index} has left; its stake is due when the auditors approve its rounds, {wait}"
            ) from None
    trail.refresh()
    return node.withdrawn_stake - stake, node.withdrawn_reward - reward


def _require_owner(trail: Trail, key: LocalAccount) -> None:
    if key.address != trail.federation.owner:
        raise BadInput(f"{key.address} is not this federation's owner; use the key of {trail.federation.owner}")
