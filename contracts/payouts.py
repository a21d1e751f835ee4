"""Collecting money: stakes, rewards, bonds, prizes and unearned funding. Each step can be asked for twice."""

from dataclasses import dataclass

from eth_account.signers.local import LocalAccount

from fedledger.contracts.abi_types import CaseStatus, StakeState, Status
from fedledger.contracts.indexer import NodeState
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.membership import conclude, undo_void_rounds
from fedledger.errors import Failure


@dataclass(frozen=True)
class Withdrawal:
    """What a node has just been paid, in wei, and whether it has more to collect later."""

    stake: int
    reward: int
    stake_waits: bool
    reward_waits: bool


def collect(ledger: Ledger, key: LocalAccount) -> int:
    """Collects a free bond, a challenger's winnings and the owner's unearned funding. Returns the amount in wei."""
    federation = ledger.federation
    undo_void_rounds(ledger, key)
    if ledger.bonds.get(key.address) is StakeState.STAKED:
        ledger.attempt(key, "reclaimBond", refusals=["StillWaiting"])
    if key.address == federation.owner and federation.protocol > 1:
        ledger.attempt(key, "reclaimFunding", refusals=["NothingDueYet"])
    amount = int(federation.read("credit", key.address))
    if amount:
        federation.send(key, "collect")
    return amount


def withdraw(ledger: Ledger, key: LocalAccount) -> Withdrawal:
    """Leaves the federation, and collects what is due to a node."""
    federation, node = ledger.federation, ledger.node_at[key.address]
    stake, reward = node.withdrawn_stake, node.withdrawn_reward
    undo_void_rounds(ledger, key)
    for other in ledger.nodes:
        # Another node's forfeit adds to this one's reward.
        if other.place is StakeState.ESCROW and (other is node or other.penalties[-1].stage is CaseStatus.CONFIRMED):
            conclude(ledger, key, other.index)
    _require_free_to_leave(ledger, node)
    if node.status is not Status.LEFT:
        federation.send(key, "resign")
    ledger.attempt(key, "withdraw", refusals=["NothingDueYet"])
    reward_waits = not node.withdrawn_reward and bool(node.standing_turns) and bool(federation.read("pool"))
    return Withdrawal(
        node.withdrawn_stake - stake, node.withdrawn_reward - reward, node.place is StakeState.STAKED, reward_waits
    )


def _require_free_to_leave(ledger: Ledger, node: NodeState) -> None:
    if node.place is StakeState.ESCROW:
        raise Failure(
            f"node {node.index}'s stake is in escrow, until its case ends or {ledger.federation.terms.wait_seconds} s "
            "pass; `fedledger audit node` shows the case"
        )
    if node.status is Status.BANNED:
        raise Failure(f"node {node.index} is banned, and its stake was forfeited")
