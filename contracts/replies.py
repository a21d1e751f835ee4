"""Sorts a node's JSON-RPC replies into results, EVM reverts, and trouble that says nothing about the chain."""

import re
from typing import Any

from web3.exceptions import ContractLogicError

from fedledger.errors import Unreachable

_HEX = re.compile(r"0x[0-9a-fA-F]*")
_EXECUTING = ("eth_call", "eth_estimateGas", "eth_sendRawTransaction")
_RESULT_TYPES: dict[str, type] = {
    "web3_clientVersion": str,
    "eth_getLogs": list,
    "eth_getBlockReceipts": list,
    "eth_getBlockByHash": dict,
    "eth_getBlockByNumber": dict,
    "eth_getTransactionByHash": dict,
    "eth_getTransactionReceipt": dict,
}
_HEX_RESULTS = (
    *_EXECUTING,
    "eth_blockNumber",
    "eth_chainId",
    "eth_gasPrice",
    "eth_getBalance",
    "eth_getCode",
    "eth_getTransactionCount",
)
# The standard's "method not found", and Besu's "method not enabled".
_UNSUPPORTED_CODES = (-32601, -32604)


class RpcError(Unreachable):
    """The node answered with a JSON-RPC error that is no revert."""

    def __init__(self, method: str, code: object, message: str) -> None:
        super().__init__(f"the chain's node answered {method} with an error: {message[:300]}")
        self.unsupported = code in _UNSUPPORTED_CODES
        self._letters = _letters(message)

    def says(self, *phrases: str) -> bool:
        """Whether the message holds one of these phrases. Clients differ in letter case and in spacing."""
        return any(_letters(phrase) in self._letters for phrase in phrases)


class EmptyResult(Unreachable):
    """The node answered with null or `0x`, which is also what a back end that lags behind the chain gives."""

    def __init__(self, method: str, result: str | None) -> None:
        super().__init__(f"the chain's node gave an empty answer to {method}; it may lag behind the chain")
        self.result = result


def result_of(method: str, response: object) -> Any:
    """Returns a reply's result. Raises `ContractLogicError` for an EVM revert, and `Unreachable` for all else."""
    if not isinstance(response, dict) or not (response.get("error") or "result" in response):
        raise Unreachable(f"the chain's node answered {method} with something that is not JSON-RPC")
    if response.get("error"):
        raise _error(method, response["error"])
    result = response["result"]
    if method not in _RESULT_TYPES and method not in _HEX_RESULTS:
        return result
    if result is None or result == "0x":
        raise EmptyResult(method, result)
    if method in _HEX_RESULTS:
        well_formed = isinstance(result, str) and _HEX.fullmatch(result) is not None
    else:
        well_formed = isinstance(result, _RESULT_TYPES[method])
    if not well_formed:
        raise Unreachable(f"the chain's node answered {method} with a malformed result")
    return result


def _error(method: str, error: object) -> Exception:
    if not isinstance(error, dict):
        return RpcError(method, None, str(error))
    message, data = str(error.get("message")), error.get("data")
    # Hardhat nests the revert's bytes, and older Nethermind writes "Reverted 0x..." under "VM execution error".
    detail = str(data.get("data") if isinstance(data, dict) else data)
    if method in _EXECUTING and ("revert" in message.lower() or detail.lower().startswith("revert")):
        output = _HEX.search(detail)
        return ContractLogicError(message, data=output[0] if output else "0x")
    return RpcError(method, error.get("code"), f"{message}: {data}" if isinstance(data, str) else message)


def _letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.lower())
