"""A web3 connection to a chain, and signed transactions on it."""

from functools import cached_property
from typing import Any, Self

from eth_account.signers.local import LocalAccount
from eth_typing import ChecksumAddress
from web3 import HTTPProvider, Web3
from web3.exceptions import TimeExhausted, Web3RPCError
from web3.providers import BaseProvider
from web3.types import RPCEndpoint, RPCResponse, TxParams, TxReceipt, Wei

from fedledger.document import to_hex
from fedledger.errors import Failure
from fedledger.wire.addresses import require_safe
from fedledger.wire.client import Unreachable

EMBEDDED_CLIENT = "fedledger-embedded/1"
GAS_MONEY = Wei(10**18)


class _Http(HTTPProvider):
    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        try:
            return super().make_request(method, params)
        except (OSError, ValueError) as error:
            raise Unreachable(
                f"no JSON-RPC answer from {self.endpoint_uri} ({type(error).__name__}); is the chain running there?"
            ) from None


class Connection:
    def __init__(self, provider: BaseProvider) -> None:
        self.web3 = Web3(provider, middleware=[])

    @classmethod
    def to(cls, url: str) -> Self:
        return cls(_Http(require_safe(url), request_kwargs={"timeout": 300}))

    @cached_property
    def chain_id(self) -> int:
        return self.web3.eth.chain_id

    def head(self) -> str:
        return to_hex(self.web3.eth.get_block("latest")["hash"])

    def now(self) -> int:
        """The time that the next block will carry."""
        return self.web3.eth.get_block("pending")["timestamp"]

    def send(self, key: LocalAccount, transaction: TxParams) -> TxReceipt:
        """Waits until it is mined. Without `gas` it is tried first, so a revert costs nothing."""
        eth = self.web3.eth
        transaction = transaction | {"from": key.address}
        try:
            tip = eth.max_priority_fee
            filled: Any = transaction | {
                "gas": transaction.get("gas") or eth.estimate_gas(transaction, "pending"),
                "nonce": eth.get_transaction_count(key.address, "pending"),
                "chainId": self.chain_id,
                "maxPriorityFeePerGas": tip,
                "maxFeePerGas": Wei(2 * eth.gas_price + tip),
            }
            sent = eth.send_raw_transaction(key.sign_transaction(filled).raw_transaction)
            receipt = eth.wait_for_transaction_receipt(sent, timeout=600)
        except (Web3RPCError, TimeExhausted) as error:
            funds = Web3.from_wei(eth.get_balance(key.address), "ether")
            raise Failure(
                f"the chain refused a transaction from {key.address}, which holds {funds} ether: {error}"
            ) from None
        if not receipt["status"]:
            # A receipt has no reason for a revert; a call that meets the same revert raises it.
            eth.call(transaction, "pending")
            raise Failure(f"transaction {sent.to_0x_hex()} failed")
        return receipt

    def fund(self, key: LocalAccount, address: ChecksumAddress, needed: int = 0) -> None:
        """Tops an account up to what it needs and some gas money. Never with a real chain's money."""
        if self.web3.client_version == EMBEDDED_CLIENT:
            lacking = needed + GAS_MONEY - self.web3.eth.get_balance(address)
            if lacking > 0:
                self.send(key, {"to": address, "value": Wei(lacking)})
