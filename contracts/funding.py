"""The ether that a party needs before its first transaction, and who sends it.

An account that has never sent a transaction cannot have spent anything. So topping up only such an account pays it
once, however often the payer is restarted.
"""

from decimal import ROUND_UP, Context

from eth_account.signers.local import LocalAccount
from eth_utils.address import to_checksum_address
from web3.types import Wei

from fedledger.config.schema import Money
from fedledger.contracts.abi_types import wei
from fedledger.contracts.connection import GAS_MONEY, Connection
from fedledger.errors import Unreachable
from fedledger.reporting.rows import ether
from fedledger.storage.kit import KitRole

# An upper bound on the gas of deploying the modules and the federation.
_DEPLOYMENT_GAS = 40_000_000
# The price may rise before the ether arrives, and a transaction offers up to twice the base fee.
_PRICE_MARGIN = 2


def starting_funds(connection: Connection, role: KitRole, money: Money, gas_money: float) -> int:
    """In wei: a party's stake, bond or rewards, a challenger's deposit, and gas unless the chain's is free."""
    price = int(connection.request("eth_gasPrice"), 16)
    if connection.embedded:
        gas: int = GAS_MONEY
    else:
        gas = wei(gas_money) if price else 0
    if role is KitRole.OWNER:
        return wei(money.rewards) + _DEPLOYMENT_GAS * _PRICE_MARGIN * price + gas
    at_risk = {KitRole.SITE: money.stake, KitRole.AGGREGATOR: money.bond, KitRole.AUDITOR: 0}[role]
    return wei(at_risk) + wei(money.deposit) + gas


def transactions_sent(connection: Connection, address: str, block: str = "latest") -> int:
    """An account's nonce."""
    return int(connection.request("eth_getTransactionCount", address, block), 16)


def sponsor(connection: Connection, owner: LocalAccount, address: str, needed: int) -> None:
    """Tops a new account up to `needed` wei, from the owner's."""
    lacking = _lacking(connection, address, needed)
    if lacking:
        require_balance(connection, owner.address, lacking, f"to sponsor {address}")
        connection.send(owner, {"to": to_checksum_address(address), "value": Wei(lacking)})


def require_starting_funds(connection: Connection, address: str, needed: int) -> None:
    """Raises `Unreachable`, with the amount to send, while a new account holds less than `needed` wei."""
    if _lacking(connection, address, needed):
        require_balance(connection, address, needed, "to start")


def require_balance(connection: Connection, address: str, needed: int, purpose: str) -> None:
    """Raises `Unreachable`, with the amount to send, while an account holds less than `needed` wei."""
    held = connection.balance(address)
    if held < needed:
        raise Unreachable(
            f"the account {address} holds {ether(held)} on chain {connection.chain_id}, and needs "
            f"{_rounded_up(needed)} {purpose}; send it the rest"
        )


def _lacking(connection: Connection, address: str, needed: int) -> int:
    # In this order: a balance that the account's own transaction has lowered is then never taken for a new one's.
    held = connection.balance(address)
    return 0 if transactions_sent(connection, address) else max(0, needed - held)


def _rounded_up(amount: int) -> str:
    """An amount in words, such that sending just that much is enough."""
    return ether(int(Context(prec=3, rounding=ROUND_UP).create_decimal(amount)))
