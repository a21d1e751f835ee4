"""A web3 connection to any EVM node, and signed transactions that are seen through to their confirmation."""

import time
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from eth_account.signers.local import LocalAccount
from eth_typing import ChecksumAddress
from hexbytes import HexBytes
from web3 import HTTPProvider, Web3
from web3.exceptions import TransactionNotFound, Web3RPCError
from web3.providers import BaseProvider
from web3.providers.rpc.utils import ExceptionRetryConfiguration
from web3.types import RPCEndpoint, RPCResponse, TxParams, TxReceipt, Wei

from fedledger.errors import Failure, Unreachable
from fedledger.wire.addresses import private_authority, require_safe

EMBEDDED_CLIENT = "fedledger-embedded/1"
GAS_MONEY = Wei(10**18)
POLL_SECONDS = 0.2
# A transaction that is not mined in this time is sent again with higher fees, at most this many times.
RESEND_SECONDS = 60
RESENDS = 8


class _Http(HTTPProvider):
    """web3 has already tried a failed request again, with a back-off, by the time that it raises."""

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        try:
            return super().make_request(method, params)
        except (OSError, ValueError) as error:
            # A hosted node's URL holds an API key, so only its host is named.
            host = str(self.endpoint_uri).split("/")[2].rpartition("@")[2]
            hint = "set FEDLEDGER_CA if it has a private CA" if "SSL" in type(error).__name__ else "is a chain there?"
            raise Unreachable(f"no JSON-RPC answer from {host} ({type(error).__name__}); {hint}") from None


class Connection:
    """A block counts once `confirmations` more stand on it."""

    def __init__(self, provider: BaseProvider, confirmations: int = 0) -> None:
        self.web3 = Web3(provider, middleware=[])
        self._confirmations = confirmations

    @classmethod
    def to(cls, url: str, confirmations: int = 0) -> Self:
        # Every request is a read or a signed transaction, so all are safe to repeat.
        retries = ExceptionRetryConfiguration(errors=(OSError,), method_allowlist=["eth", "web3"])
        options = {"timeout": (15, 300), "verify": private_authority() or True}
        provider = _Http(require_safe(url), request_kwargs=options, exception_retry_configuration=retries)
        return cls(provider, confirmations)

    @cached_property
    def chain_id(self) -> int:
        return self.web3.eth.chain_id

    @cached_property
    def embedded(self) -> bool:
        """The embedded chain never reorganises, and mines only on demand."""
        return self.web3.client_version == EMBEDDED_CLIENT

    def request(self, method: str, *params: object) -> Any:
        """The node's own JSON. web3's formatting is slow on logs, and refuses the headers of some chains."""
        return self.web3.manager.request_blocking(RPCEndpoint(method), list(params))

    def confirmed(self) -> int:
        return self.web3.eth.block_number - (0 if self.embedded else self._confirmations)

    def block_hash(self, number: int) -> str | None:
        block = self.request("eth_getBlockByNumber", hex(number), False)
        return str(block["hash"]) if block else None

    def head(self) -> str:
        return str(self.block_hash(self.confirmed()))

    def now(self) -> int:
        """The time that the next block will carry, or on a node that builds none, the last one's."""
        blocks = (self.request("eth_getBlockByNumber", tag, False) for tag in ("pending", "latest"))
        return int(next(filter(None, blocks))["timestamp"], 16)

    def send(self, key: LocalAccount, transaction: TxParams) -> TxReceipt:
        """Without `gas` it is tried first, so a revert costs nothing."""
        eth = self.web3.eth
        transaction = transaction | {"from": key.address}
        try:
            gas = transaction.get("gas") or eth.estimate_gas(transaction, "pending") * 6 // 5
            # The mined count, not the pending one: what a killed process left unmined is replaced, not queued behind.
            nonce = eth.get_transaction_count(key.address)
            receipt = self._see_through(key, transaction | {"gas": gas, "nonce": nonce, "chainId": self.chain_id})
        except Web3RPCError as error:
            funds = Web3.from_wei(eth.get_balance(key.address), "ether")
            raise Failure(
                f"the chain refused a transaction from {key.address}, which holds {funds} ether: {error}"
            ) from None
        if not receipt["status"]:
            # A receipt has no reason for a revert; a call that meets the same revert raises it.
            eth.call(transaction, "pending")
            raise Failure(f"transaction {receipt['transactionHash'].to_0x_hex()} failed")
        return receipt

    def fund(self, key: LocalAccount, address: ChecksumAddress, needed: int = 0) -> None:
        """Tops an account up to what it needs and some gas money. Never with a real chain's money."""
        if self.embedded and (lacking := needed + GAS_MONEY - self.web3.eth.get_balance(address)) > 0:
            self.send(key, {"to": address, "value": Wei(lacking)})

    def _see_through(self, key: LocalAccount, transaction: TxParams) -> TxReceipt:
        """Every version has one nonce, so at most one is mined, however often it is dropped or reorganised away."""
        eth, sent, fees = self.web3.eth, list[HexBytes](), dict[str, int]()
        for _ in range(1 + RESENDS):
            # Nodes take a replacement only at a tenth more.
            fees = {name: max(fee, fees.get(name, 0) * 5 // 4 + 1) for name, fee in self._fees().items()}
            signed = key.sign_transaction({**transaction, **fees})  # type: ignore[dict-item]
            sent.append(signed.hash)
            try:
                eth.send_raw_transaction(signed.raw_transaction)
            except Web3RPCError as error:
                if "underpriced" in str(error):
                    continue
                if not any(words in str(error) for words in ("already", "nonce too low")):
                    raise
            resend_at = time.monotonic() + RESEND_SECONDS
            while (receipt := self._receipt(sent)) or time.monotonic() < resend_at:
                if receipt and receipt["blockNumber"] <= self.confirmed():
                    return receipt
                time.sleep(POLL_SECONDS)
            # Only now: a node may count a transaction a moment before it has the receipt.
            if eth.get_transaction_count(key.address) > transaction["nonce"] and not self._receipt(sent):
                raise Unreachable(f"another transaction from {key.address} took this one's place; try again")
        raise Unreachable(f"the chain has not mined transaction {sent[-1].to_0x_hex()}, although its fees were raised")

    def _fees(self) -> dict[str, int]:
        base = self.request("eth_getBlockByNumber", "latest", False).get("baseFeePerGas")
        if base is None:
            return {"gasPrice": self.web3.eth.gas_price}
        tip = max(1, self.web3.eth.max_priority_fee)
        return {"maxPriorityFeePerGas": tip, "maxFeePerGas": 2 * int(base, 16) + tip}

    def _receipt(self, sent: list[HexBytes]) -> TxReceipt | None:
        for version in sent:
            with suppress(TransactionNotFound):
                return self.web3.eth.get_transaction_receipt(version)
        return None
