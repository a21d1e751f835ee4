"""Collecting money: stakes, rewards, bonds, prizes and unearned funding. Each step can be asked for twice."""

from dataclasses import dataclass

from eth_account.signers.local import LocalAccount

from fedledger.contracts.folding import NodeTrail
from fedledger.contracts.membership import conclude, undo_void_rounds
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Place, Stage, Status
from fedledger.errors import Failure


@dataclass(frozen=True)
class Withdrawal:
    """What a node has just been paid, in wei, and whether it has more to collect later."""

    stake: int
    reward: int
    stake_waits: bool
    reward_waits: bool


def collect(trail: Trail, key: LocalAccount) -> int:
    """Collects a free bond, a challenger's winnings and the owner's unearned funding. Returns the amount in wei."""
    federation = trail.federation
    undo_void_rounds(trail, key)
    if trail.bonds.get(key.address) is Place.STAKED:
        trail.attempt(key, "reclaimBond", refusals=["StillWaiting"])
    if key.address == federation.owner and federation.protocol > 1:
        trail.attempt(key, "reclaimFunding", refusals=["NothingDueYet"])
    amount = int(federation.read("credit", key.address))
    if amount:
        federation.send(key, "collect")
    return amount


def withdraw(trail: Trail, key: LocalAccount) -> Withdrawal:
    """Leaves the federation, and collects what is due to a node."""
    federation, node = trail.federation, trail.node_at[key.address]
    stake, reward = node.withdrawn_stake, node.withdrawn_reward
    undo_void_rounds(trail, key)
    for other in trail.nodes:
        # Another node's forfeit adds to this one's reward.
        if other.place is Place.ESCROW and (other is node or other.penalties[-1].stage is Stage.CONFIRMED):
            conclude(trail, key, other.index)
    _require_free_to_leave(trail, node)
    if node.status is not Status.LEFT:
        federation.send(key, "resign")
    trail.attempt(key, "withdraw", refusals=["NothingDueYet"])
    reward_waits = not node.withdrawn_reward and bool(node.standing_turns) and bool(federation.read("pool"))
    return Withdrawal(
        node.withdrawn_stake - stake, node.withdrawn_reward - reward, node.place is Place.STAKED, reward_waits
    )


def _require_free_to_leave(trail: Trail, node: NodeTrail) -> None:
    if node.place is Place.ESCROW:
        raise Failure(
            f"node {node.index}'s stake is in escrow, until its case ends or {trail.federation.terms.wait_seconds} s "
            "pass; `fedledger audit node` shows the case"
        )
    if node.status is Status.BANNED:
        raise Failure(f"node {node.index} is banned, and its stake was forfeited")
