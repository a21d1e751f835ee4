"""JSON-RPC for the embedded chain: reads and signed transactions, and nothing that bends its rules."""

import json
from collections.abc import Callable
from typing import Any

from eth.abc import BlockAPI, BlockHeaderAPI, ComputationAPI
from eth.exceptions import HeaderNotFound
from eth_utils.exceptions import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from web3.providers import BaseProvider
from web3.types import RPCEndpoint, RPCResponse

from fedledger.contracts.connection import EMBEDDED_CLIENT
from fedledger.contracts.embedded.chain import EmbeddedChain, ExecutionReverted, Refused
from fedledger.contracts.embedded.filters import Filters
from fedledger.contracts.embedded.rpc_json import block_json, to_json, transaction_json
from fedledger.protocol.document import from_hex, to_hex
from fedledger.transport.http_server import read_body
from fedledger.transport.monitoring import monitoring

MAX_REQUEST_BYTES = 2**22
MAX_BATCH = 1000
MAX_FILTER_BYTES = 2**14
MAX_FEE_HISTORY = 1024
MAX_PERCENTILES = 100


class Rpc(BaseProvider):
    """Answers JSON-RPC requests from the embedded chain. It is also a web3 provider, for callers in its process."""

    def __init__(self, chain: EmbeddedChain) -> None:
        super().__init__()
        self._chain = chain
        backend = chain.backend
        filters = self._filters = Filters(lambda: chain.head.block_number)

        def state(tag: str) -> Any:
            return backend.chain.get_vm(self._header(tag)).state

        self._methods: dict[str, Callable[..., Any]] = {
            "web3_clientVersion": lambda: EMBEDDED_CLIENT,
            "net_version": lambda: str(chain.chain_id),
            "eth_chainId": lambda: hex(chain.chain_id),
            "eth_accounts": list,
            "eth_syncing": lambda: False,
            "eth_blockNumber": lambda: hex(chain.head.block_number),
            "eth_gasPrice": lambda: hex(chain.pending().base_fee_per_gas or 0),
            "eth_maxPriorityFeePerGas": lambda: "0x0",
            "eth_getBalance": lambda who, tag="latest": hex(state(tag).get_balance(from_hex(who))),
            "eth_getTransactionCount": lambda who, tag="latest": hex(state(tag).get_nonce(from_hex(who))),
            "eth_getCode": lambda who, tag="latest": to_hex(state(tag).get_code(from_hex(who))),
            "eth_getStorageAt": lambda who, slot, tag="latest": to_hex(
                state(tag).get_storage(from_hex(who), int(slot, 16)).to_bytes(32)
            ),
            "eth_getBlockByNumber": self._block,
            "eth_getBlockByHash": self._block,
            "eth_getTransactionByHash": self._transaction,
            "eth_getTransactionReceipt": chain.snapshot.receipt,
            "eth_getBlockReceipts": self._receipts,
            "eth_getLogs": self._logs,
            "eth_newFilter": self._new_log_filter,
            "eth_newBlockFilter": lambda: filters.install(self._block_hashes),
            # Each transaction is mined at once, so it is reported along with its block.
            "eth_newPendingTransactionFilter": lambda: filters.install(self._transaction_hashes),
            "eth_getFilterChanges": filters.changes,
            "eth_getFilterLogs": filters.logs,
            "eth_uninstallFilter": filters.uninstall,
            "eth_feeHistory": self._fee_history,
            "eth_call": lambda call, tag="latest": to_hex(self._simulate(call, tag)[0].output),
            "eth_estimateGas": self._estimate,
            "eth_sendRawTransaction": lambda raw: to_hex(chain.submit(from_hex(raw))),
        }

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        """Answers one request from this process."""
        params = json.loads(json.dumps(params, default=to_json))
        response: RPCResponse = self.respond({"id": 0, "method": method, "params": params})
        return response

    def respond(self, request: Any) -> Any:
        """Answers one decoded JSON-RPC request, with a result or an error."""
        if not isinstance(request, dict) or not isinstance(request.get("method"), str):
            return _error(None, -32600, "invalid request")
        method = self._methods.get(request["method"])
        if method is None:
            return _error(request.get("id"), -32601, "this chain serves only reads and signed transactions")
        try:
            with self._chain.lock:
                return {"jsonrpc": "2.0", "id": request.get("id"), "result": method(*request.get("params") or [])}
        except ExecutionReverted as revert:
            return _error(request.get("id"), 3, "execution reverted", data=to_hex(revert.output))
        except (Refused, HeaderNotFound) as error:
            return _error(request.get("id"), -32000, str(error))
        except (TypeError, ValueError, AttributeError, OverflowError, ValidationError) as error:
            return _error(request.get("id"), -32602, f"invalid parameters: {error}")

    def app(self) -> Starlette:
        """The HTTP application, with its health and metrics routes."""

        async def endpoint(request: Request) -> JSONResponse:
            try:
                body = json.loads(await read_body(request, MAX_REQUEST_BYTES))
            except (ValueError, RecursionError):
                return JSONResponse(_error(None, -32700, "parse error"))
            if isinstance(body, list) and 0 < len(body) <= MAX_BATCH:
                return JSONResponse(await run_in_threadpool(lambda: [self.respond(item) for item in body]))
            return JSONResponse(await run_in_threadpool(self.respond, body))

        gauges = {
            "block": ("The last block mined", lambda: int(self.respond({"method": "eth_blockNumber"})["result"], 16))
        }
        return Starlette(routes=[Route("/", endpoint, methods=["POST"]), *monitoring(gauges)])

    def _header(self, tag: str) -> BlockHeaderAPI:
        """The header that a tag, a number or a hash names."""
        chain = self._chain.backend.chain
        if tag in ("latest", "safe", "finalized"):
            return self._chain.head
        if tag == "pending":
            return self._chain.pending()
        header: BlockHeaderAPI = (
            chain.get_block_header_by_hash(from_hex(tag))
            if len(tag) == 66
            else chain.get_canonical_block_header_by_number(0 if tag == "earliest" else int(tag, 16))
        )
        return header

    def _body(self, tag: str) -> BlockAPI:
        block: BlockAPI = self._chain.backend.chain.get_block_by_header(self._header(tag))
        return block

    def _block(self, tag: str, full: bool = False) -> Any:
        try:
            return block_json(self._body(tag), full, tag == "pending")
        except HeaderNotFound:
            return None

    def _transaction(self, transaction: str) -> Any:
        receipt = self._chain.snapshot.receipt(transaction)
        return receipt and transaction_json(self._body(receipt["blockHash"]), int(receipt["transactionIndex"], 16))

    def _receipts(self, tag: str) -> list[Any]:
        return [self._chain.snapshot.receipt(to_hex(sent.hash)) for sent in self._body(tag).transactions]

    def _number(self, tag: str) -> int:
        return int(tag, 16) if tag.startswith("0x") and len(tag) < 66 else self._header(tag).block_number

    def _logs(self, query: dict[str, Any]) -> list[Any]:
        ends = (query.get("blockHash") or query.get(end) or "latest" for end in ("fromBlock", "toBlock"))
        first, last = map(self._number, ends)
        return self._chain.snapshot.logs(first, last, [query.get("address"), *(query.get("topics") or [])])

    def _new_log_filter(self, query: dict[str, Any]) -> str:
        if len(json.dumps(query)) > MAX_FILTER_BYTES:
            raise Refused(f"a filter may take up to {MAX_FILTER_BYTES} bytes")
        # Refuses a malformed query now, and not at every poll.
        self._logs(query | {"fromBlock": "pending"})
        start = self._number(query.get("blockHash") or query.get("fromBlock") or "latest")

        def matches(first: int, last: int) -> list[Any]:
            end = min(last, self._number(query.get("blockHash") or query.get("toBlock") or "latest"))
            return self._logs(query | {"blockHash": None, "fromBlock": hex(max(first, start)), "toBlock": hex(end)})

        return self._filters.install(matches, of_logs=True)

    def _block_hashes(self, first: int, last: int) -> list[str]:
        return [to_hex(self._header(hex(number)).hash) for number in range(first, last + 1)]

    def _transaction_hashes(self, first: int, last: int) -> list[str]:
        blocks = (self._body(hex(number)) for number in range(first, last + 1))
        return [to_hex(sent.hash) for block in blocks for sent in block.transactions]

    def _fee_history(self, count: str | int, newest: str, percentiles: list[float] | None = None) -> dict[str, Any]:
        """The base fees of some blocks and of the next. A block has one transaction, whose tip is every percentile."""
        if len(percentiles or []) > MAX_PERCENTILES:
            raise ValueError(f"ask for at most {MAX_PERCENTILES} percentiles")
        last = self._header("latest" if newest == "pending" else newest)
        wanted = min(MAX_FEE_HISTORY, count if isinstance(count, int) else int(count, 16))
        first = max(0, last.block_number + 1 - wanted)
        headers = [self._header(hex(number)) for number in range(first, last.block_number + 1)]
        following = self._header("pending" if last == self._chain.head else hex(last.block_number + 1))
        history: dict[str, Any] = {
            "oldestBlock": hex(first),
            "baseFeePerGas": [hex(header.base_fee_per_gas or 0) for header in (*headers, following)],
            "gasUsedRatio": [header.gas_used / header.gas_limit for header in headers],
        }
        if percentiles:
            history["reward"] = [[hex(self._tip(header))] * len(percentiles) for header in headers]
        return history

    def _tip(self, header: BlockHeaderAPI) -> int:
        prices = [int(receipt["effectiveGasPrice"], 16) for receipt in self._receipts(hex(header.block_number))]
        return prices[0] - (header.base_fee_per_gas or 0) if prices else 0

    def _simulate(self, call: dict[str, str], tag: str) -> tuple[ComputationAPI, int]:
        computation, gas = self._chain.simulate(
            self._header(tag),
            from_hex(call.get("from") or "00" * 20),
            from_hex(call.get("to") or ""),
            int(call.get("value") or "0", 16),
            from_hex(call.get("input") or call.get("data") or ""),
        )
        if computation.is_error:
            raise ExecutionReverted(computation.output)
        return computation, gas

    def _estimate(self, call: dict[str, str], tag: str = "pending") -> str:
        """Estimates gas by one run, with a margin for what calls hold back. eth-tester's search takes twenty runs."""
        gas = self._simulate(call, "pending" if tag == "latest" else tag)[1]
        calldata_floor = 21_000 + 20 * len(call.get("input") or call.get("data") or "")
        return hex(max(gas + gas // 16 + 10_000, calldata_floor))


def _error(identifier: Any, code: int, message: str, **more: str) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": identifier, "error": {"code": code, "message": message, **more}}
