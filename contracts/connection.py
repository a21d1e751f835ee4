"""A connection to any EVM node. Each request gives a result, an EVM revert (`ContractLogicError`) or `Unreachable`."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self, TypeVar

from eth_account.signers.local import LocalAccount
from eth_typing import ChecksumAddress
from hexbytes import HexBytes
from web3 import Web3
from web3._utils.method_formatters import receipt_formatter
from web3.exceptions import ContractLogicError
from web3.providers import BaseProvider
from web3.types import RPCEndpoint, RPCResponse, TxParams, TxReceipt, Wei

from fedledger.contracts.pending_transaction import NotSent, PendingTransaction
from fedledger.contracts.replies import EmptyResult, RpcError, result_of
from fedledger.contracts.transport import HttpTransport
from fedledger.errors import Failure, Unreachable
from fedledger.protocol.document import from_hex, to_hex
from fedledger.transport.retry import retry

log = logging.getLogger(__name__)

EMBEDDED_CLIENT = "fedledger-embedded/1"
GAS_MONEY = Wei(10**18)
RETRY_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8)
BLOCKS_PER_QUERY = 2_000
# A node that reports a lower block than before is taken to lag for this long, and after that to have reorganised.
LAG_SECONDS = 60
# How long after a deadline a chain is given to mine a block unasked.
IDLE_CHAIN_SECONDS = 15

# For these an empty answer can be true, so it is believed once every retry has given it.
_MAY_BE_EMPTY = ("eth_getBlockByHash", "eth_getCode", "eth_getTransactionByHash", "eth_getTransactionReceipt")

Result = TypeVar("Result")


class NotIndexed(Unreachable):
    """The node cannot find a transaction by its hash, which does not show that the chain lacks it."""

    def __init__(self, transaction: str) -> None:
        super().__init__(
            f"the chain's node no longer has transaction {transaction}, or has not indexed it yet; "
            "use a node that keeps the whole history (for geth, --history.transactions 0)"
        )


class Connection:
    """Reads a chain and sends transactions to it. A block counts once `confirmations` more stand on it."""

    def __init__(self, provider: BaseProvider, confirmations: int = 0) -> None:
        self.web3 = Web3(_Retrying(self), middleware=[])
        self._provider = provider
        self._confirmations = confirmations
        self._highest = 0
        self._highest_seen_at = 0.0
        self._clock_offset = 0.0
        self._sending: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._unconfirmed: dict[tuple[str, ...], PendingTransaction] = {}

    @classmethod
    def to(cls, url: str, confirmations: int = 0) -> Self:
        """Connects to a node's HTTP endpoint."""
        return cls(HttpTransport(url), confirmations)

    def request_once(self, method: str, *params: object) -> Any:
        """Makes one request, and returns its result or raises. Every request to the node passes through here."""
        return result_of(method, self._provider.make_request(RPCEndpoint(method), list(params)))

    def request(self, method: str, *params: object) -> Any:
        """Makes a request, with retries, and returns the node's own JSON: web3's formatting is slow on logs."""
        try:
            return _retrying(lambda: self.request_once(method, *params))
        except EmptyResult as empty:
            if method in _MAY_BE_EMPTY:
                return empty.result
            raise

    @cached_property
    def chain_id(self) -> int:
        """The EIP-155 chain id."""
        return int(self.request("eth_chainId"), 16)

    @cached_property
    def embedded(self) -> bool:
        """Whether this is the embedded chain, which never reorganises, and mines only on demand."""
        try:
            return bool(self.request("web3_clientVersion") == EMBEDDED_CLIENT)
        except RpcError as error:
            if error.unsupported:
                return False
            raise

    def height(self) -> int:
        """The number of the latest block. A back end that is behind what this connection has seen is asked again."""

        def attempt() -> int:
            highest = self._highest
            number = int(self.request_once("eth_blockNumber"), 16)
            if number < highest:
                if time.monotonic() - self._highest_seen_at < LAG_SECONDS:
                    raise Unreachable(f"the chain's node is at block {number}, behind block {highest} seen before")
                log.warning("the chain has gone back from block %d to block %d", highest, number)
                self._highest = number
            self.saw(number)
            return number

        return _retrying(attempt)

    def saw(self, block: int) -> None:
        """Notes that the chain has reached this block."""
        if block >= self._highest:
            self._highest, self._highest_seen_at = block, time.monotonic()

    def confirmed(self) -> int:
        """The number of the latest block that counts."""
        return max(0, self.height() - (0 if self.embedded else self._confirmations))

    def block(self, number: int, full: bool = False) -> dict[str, Any]:
        """A block, with its transactions whole or as hashes. One that the node lacks is `Unreachable`."""
        block: dict[str, Any] = self.request("eth_getBlockByNumber", hex(number), full)
        return block

    def block_hash(self, number: int) -> str:
        """The hash of the block with this number."""
        return str(self.block(number)["hash"])

    def head(self) -> str:
        """The hash of the latest block that counts."""
        return self.block_hash(self.confirmed())

    def balance(self, address: str) -> int:
        """An account's balance, in wei."""
        return int(self.request("eth_getBalance", address, "latest"), 16)

    def code(self, address: str) -> bytes:
        """The code at an address. It is empty only if the node still says so after every retry."""
        return from_hex(self.request("eth_getCode", address, "latest") or "0x")

    def call(self, transaction: TxParams, block: int | str = "pending") -> bytes:
        """Runs a function that returns something, and sends nothing. An empty result is `Unreachable`."""
        tag = hex(block) if isinstance(block, int) else block
        return from_hex(self.request("eth_call", _call_json(transaction), tag))

    def logs(self, address: str, first: int, last: int) -> Iterator[dict[str, Any]]:
        """A contract's logs in these blocks, both included. Nodes limit queries in many ways, so one is halved."""
        span = BLOCKS_PER_QUERY
        while first <= last:
            end = min(last, first + span - 1)
            query = {"address": address, "fromBlock": hex(first), "toBlock": hex(end)}
            request = self.request if end == first else self.request_once
            try:
                found = request("eth_getLogs", query)
            except Unreachable as error:
                if end == first:
                    raise
                log.debug("asking for fewer blocks than %d to %d: %s", first, end, error)
                span = (end - first + 1) // 2
            else:
                yield from found
                first = end + 1
                span = min(BLOCKS_PER_QUERY, span + span // 4 + 1)

    def transaction(self, transaction: str, block: int | None = None) -> dict[str, Any]:
        """A mined transaction. Given its block, it is found even after the node has dropped it from its index."""
        if block is None:
            return self._indexed("eth_getTransactionByHash", transaction)
        return _pick(self.block(block, full=True)["transactions"], "hash", transaction)

    def receipt(self, transaction: str, block: int | None = None) -> dict[str, Any]:
        """A transaction's receipt. Given its block, it is found even after the node has dropped it from its index."""
        if block is None:
            return self._indexed("eth_getTransactionReceipt", transaction)
        try:
            return _pick(self.request("eth_getBlockReceipts", hex(block)), "transactionHash", transaction)
        except RpcError as error:
            if not error.unsupported:
                raise
        return self.receipt(transaction)

    def block_of(self, transaction: str, first: int, last: int) -> int | None:
        """Searches these blocks, latest first, for a transaction. None shows that none of them holds it."""
        for number in range(last, first - 1, -1):
            if transaction.lower() in self.block(number)["transactions"]:
                return number
        return None

    def now(self) -> int:
        """The time that the next block will carry, or on a node that builds none, the last one's."""
        try:
            block = self.request_once("eth_getBlockByNumber", "pending", False)
        except Unreachable as error:
            log.debug("no pending block: %s", error)
            block = self.request("eth_getBlockByNumber", "latest", False)
        return int(block["timestamp"], 16)

    def reached(self, key: LocalAccount, deadline: int) -> bool:
        """Whether the chain's time has reached a deadline. It does not wait, so call it in a polling loop.

        Time stands still on a chain that mines no empty blocks. So once this machine's clock is well past the
        deadline, `key` sends itself nothing, which makes a block, and that block's time corrects the clock.
        """
        now = self.now()
        if now >= deadline or self.embedded:
            return now >= deadline
        self._clock_offset = max(self._clock_offset, now - time.time())
        if time.time() + self._clock_offset < deadline + IDLE_CHAIN_SECONDS:
            return False
        receipt = self.send(key, {"to": key.address})
        now = int(self.block(receipt["blockNumber"])["timestamp"], 16)
        self._clock_offset = now - time.time()
        return now >= deadline

    def send(self, key: LocalAccount, transaction: TxParams) -> TxReceipt:
        """Sends a transaction and waits for its confirmation. Without `gas`, one that would revert costs nothing.

        If it raises `Unreachable` and is called again with the same transaction, it goes on waiting for the first
        one, so the action is never done twice.
        """
        call = _call_json(transaction | {"from": key.address})
        action = tuple(call.values())
        with self._sending[key.address]:
            if action not in self._unconfirmed:
                self._unconfirmed[action] = PendingTransaction(self, key, call, transaction.get("gas"))
            try:
                receipt = self._unconfirmed[action].confirm()
            except (NotSent, ContractLogicError):
                del self._unconfirmed[action]
                raise
            del self._unconfirmed[action]
        if int(receipt["status"], 16) != 1:
            # A receipt has no reason for a revert; an estimate that meets the same revert raises it.
            self.request("eth_estimateGas", call, "pending")
            raise Failure(f"transaction {receipt['transactionHash']} failed")
        formatted: TxReceipt = receipt_formatter(receipt)
        return formatted

    def fund(self, key: LocalAccount, address: ChecksumAddress, needed: int = 0) -> None:
        """Tops an account up to what it needs and some gas money. Never with a real chain's money."""
        if not self.embedded:
            return
        lacking = needed + GAS_MONEY - self.balance(address)
        if lacking > 0:
            self.send(key, {"to": address, "value": Wei(lacking)})

    def _indexed(self, method: str, transaction: str) -> dict[str, Any]:
        try:
            found: dict[str, Any] | None = self.request(method, transaction)
        except RpcError as error:
            if error.says("indexing"):
                raise NotIndexed(transaction) from None
            raise
        if not isinstance(found, dict) or found.get("blockNumber") is None:
            raise NotIndexed(transaction)
        return found


class _Retrying(BaseProvider):
    """Passes the requests of `Connection.web3` through the connection's own sorting and retries."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        return {"jsonrpc": "2.0", "id": 0, "result": self._connection.request(method, *params)}


def _retrying(attempt: Callable[[], Result]) -> Result:
    return retry(attempt, RETRY_PAUSES, _may_pass)


def _may_pass(failure: Failure) -> bool:
    return isinstance(failure, Unreachable) and not (isinstance(failure, RpcError) and failure.unsupported)


def _call_json(transaction: TxParams) -> dict[str, str]:
    """A transaction's sender, recipient, data and value, as JSON-RPC takes them."""
    parties = {"from": transaction.get("from"), "to": transaction.get("to")}
    call = {name: Web3.to_checksum_address(address) for name, address in parties.items() if address}
    return {**call, "data": to_hex(HexBytes(transaction.get("data", b""))), "value": hex(transaction.get("value", 0))}


def _pick(items: list[dict[str, Any]], field: str, transaction: str) -> dict[str, Any]:
    for item in items:
        if item[field] == transaction.lower():
            return item
    raise NotIndexed(transaction)
