"""Reads a federation's events from the chain, in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from eth_abi import decode
from eth_utils.abi import collapse_if_tuple, event_abi_to_log_topic
from web3.exceptions import Web3RPCError

from fedledger.contracts.federation import Federation, abi
from fedledger.document import from_hex, to_hex
from fedledger.errors import Unreachable

_BLOCKS_PER_QUERY = 2_000


@dataclass(frozen=True)
class Event:
    name: str
    fields: dict[str, Any]
    block: int
    transaction: str


def read_events(federation: Federation, first: int, last: int) -> Iterator[Event]:
    for log in _logs(federation, first, last):
        if log["topics"] and log["topics"][0] in _declared():
            name, inputs, types = _declared()[log["topics"][0]]
            # Indexed fields come first and are static, so topics and data decode as two plain tuples.
            topics, indexed = b"".join(map(from_hex, log["topics"][1:])), len(log["topics"]) - 1
            decoded = (*decode(types[:indexed], topics), *decode(types[indexed:], from_hex(log["data"])))
            yield Event(name, _by_name(inputs, decoded), int(log["blockNumber"], 16), log["transactionHash"])


def _logs(federation: Federation, first: int, last: int) -> Iterator[Any]:
    """Nodes limit a query's blocks or its results, each in its own way, so a refused query is halved."""
    span = _BLOCKS_PER_QUERY
    while first <= last:
        end = min(last, first + span - 1)
        query = {"address": federation.address, "fromBlock": hex(first), "toBlock": hex(end)}
        try:
            logs = federation.connection.request("eth_getLogs", query)
        except Web3RPCError as error:
            if not (span := (end - first + 1) // 2):
                raise Unreachable(f"the chain will not give the logs of block {first}: {error}") from None
        else:
            yield from logs
            first = end + 1


@cache
def _declared() -> dict[str, tuple[str, list[Any], list[str]]]:
    """Strings are read as bytes: the chain does not check that they are UTF-8, and a bad one must stop no reader."""
    return {
        to_hex(event_abi_to_log_topic(event)): (
            name,
            event["inputs"],
            [collapse_if_tuple(field).replace("string", "bytes") for field in event["inputs"]],
        )
        for name, event in abi("event").items()
    }


def _by_name(inputs: list[Any], decoded: tuple[Any, ...]) -> dict[str, Any]:
    def field(described: Any, value: Any) -> Any:
        if described["type"] == "string":
            return value.decode(errors="replace")
        if described["type"] == "tuple[]":
            return [_by_name(described["components"], item) for item in value]
        return _by_name(described["components"], value) if described["type"] == "tuple" else value

    return {described["name"]: field(described, value) for described, value in zip(inputs, decoded, strict=True)}
