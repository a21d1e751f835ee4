"""One transaction, followed from its first broadcast to its confirmation."""

import logging
import time
from typing import TYPE_CHECKING, Any

from eth_account.signers.local import LocalAccount
from web3 import Web3

from fedledger.contracts.replies import EmptyResult, RpcError
from fedledger.errors import Unreachable
from fedledger.protocol.document import to_hex
from fedledger.transport.retry import Poller

if TYPE_CHECKING:
    from fedledger.contracts.connection import Connection

log = logging.getLogger(__name__)

# A transaction that is not mined in this time is sent again with higher fees, at most this many times.
RESEND_SECONDS = 60.0
RESENDS = 8
EMBEDDED_GAS_LIMIT = 60_000_000

_HELD_OR_MINED = ("already", "known transaction", "nonce too low", "old nonce", "invalid transaction nonce")
_UNDERPRICED = ("underpriced", "fee too low", "less than block base fee", "below configured minimum")
_NEVER_MINED = (
    "insufficient funds",
    "upfront cost exceeds",
    "cannot afford",
    "enough balance",
    "oversized",
    "intrinsic gas",
    "block gas limit",
    "chain id",
    "read-only",
)


class NotSent(Unreachable):
    """A transaction of which no version can be mined, so it is safe to start afresh."""


class PendingTransaction:
    """Sends one transaction, with higher fees if it is not mined, and waits for its confirmation.

    Every version of it has one nonce, so at most one is mined, however often it is sent or reorganised away.
    """

    def __init__(self, connection: "Connection", key: LocalAccount, call: dict[str, str], gas: int | None) -> None:
        self._connection = connection
        self._key = key
        self._call = call
        # The nonce is the mined count, not the pending one, so what a killed process left unmined is replaced.
        # Either the block number or the latest state may come from a back end that lags.
        self._start = connection.height()
        self._nonce = max(self._count(hex(self._start)), self._count("latest"))
        self._fees = self._market_fees()
        self._gas = gas or self._estimate()
        self._versions: list[str] = []
        self._raises = 0
        self._trouble = "it is not mined yet"
        self._may_be_held = False
        self._counted_at: int | None = None

    def confirm(self) -> dict[str, Any]:
        """Broadcasts the transaction and returns its confirmed receipt. After `Unreachable` it may be called again."""
        poller, started = Poller(0.02, 2.0), time.monotonic()
        resend_at, warned = started, False
        while time.monotonic() < started + (1 + RESENDS) * RESEND_SECONDS:
            try:
                receipt = self._receipt() if self._versions else None
                if receipt and int(receipt["blockNumber"], 16) <= self._connection.confirmed():
                    return receipt
                if receipt:
                    self._trouble = (
                        "too few blocks follow it; on a chain without empty blocks, ask for no confirmations"
                    )
                elif time.monotonic() >= resend_at and self._broadcast():
                    resend_at = time.monotonic() + RESEND_SECONDS
                    continue
            except NotSent:
                raise
            except Unreachable as error:
                log.debug("still waiting for a transaction of %s: %s", self._key.address, error)
                self._trouble = str(error)
            if not warned and time.monotonic() > started + RESEND_SECONDS / 2:
                log.warning("waiting for transaction %s: %s", self._versions[-1], self._trouble)
                warned = True
            poller.wait()
        raise Unreachable(f"the chain has not confirmed transaction {self._versions[-1]}: {self._trouble}")

    def _estimate(self) -> int:
        if not self._connection.embedded:
            return int(self._connection.request("eth_estimateGas", self._call, "pending"), 16) * 6 // 5
        # The embedded chain refuses a transaction that reverts, so an estimate would only run it twice.
        spare = self._connection.balance(self._key.address) - int(self._call["value"], 16)
        affordable = spare // max(1, self._fees["maxFeePerGas"])
        return max(21_000, min(EMBEDDED_GAS_LIMIT, affordable))

    def _market_fees(self) -> dict[str, int]:
        """The fees that the node suggests. On a free-gas chain they are zero."""
        price = int(self._connection.request("eth_gasPrice"), 16)
        latest = self._connection.request("eth_getBlockByNumber", "latest", False)
        if latest.get("baseFeePerGas") is None:
            return {"gasPrice": price}
        base = int(latest["baseFeePerGas"], 16)
        tip = max(0, price - base)
        return {"maxPriorityFeePerGas": tip, "maxFeePerGas": 2 * base + tip}

    def _raise_fees(self) -> None:
        """Raises each fee by a quarter, since nodes want a tenth more for a replacement. Free gas stays free."""
        offered = self._fees
        if self._may_raise:
            offered = {name: fee * 5 // 4 + 1 for name, fee in offered.items()}
        self._fees = {name: max(fee, offered.get(name, 0)) for name, fee in self._market_fees().items()}
        self._raises += 1

    @property
    def _may_raise(self) -> bool:
        """Whether the fees may rise again. A node that calls every fee too low must not run them up."""
        return self._raises < RESENDS and any(self._fees.values())

    def _broadcast(self) -> bool:
        """Sends a version, and returns whether to wait before sending another."""
        if self._may_be_held:
            self._raise_fees()
        fields: dict[str, Any] = {"nonce": self._nonce, "gas": self._gas, "chainId": self._connection.chain_id}
        fields |= self._call | self._fees
        signed = self._key.sign_transaction(fields)
        version = to_hex(signed.hash)
        first = not self._versions
        if version not in self._versions:
            self._versions.append(version)
        self._may_be_held = False
        try:
            self._connection.request_once("eth_sendRawTransaction", to_hex(signed.raw_transaction))
        except RpcError as error:
            self._trouble = str(error)
            if error.says(*_UNDERPRICED) and self._may_raise:
                self._raise_fees()
                return False
            if error.says(*_NEVER_MINED):
                # An earlier version may have got through, and spent the money that this one lacks.
                if first or self._count("pending") <= self._nonce:
                    raise self._refusal(error) from None
            elif not error.says(*_HELD_OR_MINED, *_UNDERPRICED):
                log.debug("a transaction of %s will be sent again: %s", self._key.address, error)
                return False
        self._may_be_held = True
        return True

    def _count(self, block: str) -> int:
        return int(self._connection.request("eth_getTransactionCount", self._key.address, block), 16)

    def _refusal(self, error: RpcError) -> NotSent:
        funds = Web3.from_wei(self._connection.balance(self._key.address), "ether")
        return NotSent(f"the chain refused a transaction from {self._key.address}, which holds {funds} ether: {error}")

    def _receipt(self) -> dict[str, Any] | None:
        try:
            receipt: dict[str, Any] = self._connection.request_once("eth_getTransactionReceipt", self._versions[-1])
        except (EmptyResult, RpcError) as error:
            log.debug("no receipt for %s: %s", self._versions[-1], error)
            return self._receipt_by_nonce()
        self._connection.saw(int(receipt["blockNumber"], 16))
        return receipt

    def _receipt_by_nonce(self) -> dict[str, Any] | None:
        """Finds what used the nonce in the blocks themselves, since an index may lag, and any version may be mined."""
        last = self._connection.confirmed()
        if self._count(hex(last)) <= self._nonce:
            return None
        mined = self._with_nonce(last)
        if mined and self._does(mined):
            return self._connection.receipt(mined["hash"], int(mined["blockNumber"], 16))
        self._counted_at = self._counted_at or last
        # A node may count a transaction a moment before it serves its block.
        if mined or last > self._counted_at + 1:
            raise NotSent(f"another transaction from {self._key.address} took this one's place; try again")
        return None

    def _with_nonce(self, last: int) -> dict[str, Any] | None:
        wanted = self._key.address.lower(), self._nonce
        for number in range(last, self._start, -1):
            for mined in self._connection.block(number, full=True)["transactions"]:
                if (mined["from"].lower(), int(mined["nonce"], 16)) == wanted:
                    return dict(mined)
        return None

    def _does(self, mined: dict[str, Any]) -> bool:
        """Whether a mined transaction is this action, sent by this process or by one that was killed."""
        recipient = (mined.get("to") or "").lower()
        action = (self._call.get("to", "").lower(), self._call["data"], int(self._call["value"], 16))
        return (recipient, mined["input"], int(mined["value"], 16)) == action
