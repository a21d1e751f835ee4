"""Reads a federation's events from the chain, in order."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from eth_abi import decode
from eth_utils.abi import collapse_if_tuple, event_abi_to_log_topic

from fedledger.contracts.federation import Federation, abi
from fedledger.protocol.document import from_hex, to_hex

Reader = Callable[[bytes, bytes], dict[str, Any]]


class Event(NamedTuple):
    """One decoded event, with its place on the chain."""

    name: str
    fields: dict[str, Any]
    block: int
    transaction: str
    block_hash: str


def read_events(federation: Federation, first: int, last: int) -> Iterator[Event]:
    """Yields a federation's events in these blocks, both included."""
    for log in federation.connection.logs(federation.address, first, last):
        if log["topics"] and log["topics"][0] in _declared():
            name, read = _declared()[log["topics"][0]]
            topics = b"".join(map(from_hex, log["topics"][1:]))
            fields = read(topics, from_hex(log["data"]))
            yield Event(name, fields, int(log["blockNumber"], 16), log["transactionHash"], log["blockHash"])


@cache
def entry_dtype() -> np.dtype[np.void]:
    """The layout of an ABI-encoded `Entry`, which takes a word for each field. Its numbers have at most 32 bits."""
    fields = abi("event")["RoundFinalised"]["inputs"][-1]["components"]
    formats = [np.dtype("V32" if field["type"] == "bytes32" else ">u4") for field in fields]
    offsets = [32 * (place + 1) - format.itemsize for place, format in enumerate(formats)]
    return np.dtype({"names": [field["name"] for field in fields], "formats": formats, "offsets": offsets})


@cache
def _declared() -> dict[str, tuple[str, Reader]]:
    return {
        to_hex(event_abi_to_log_topic(event)): (name, _PER_NODE.get(name) or _reader(event["inputs"]))
        for name, event in abi("event").items()
    }


def _reader(inputs: list[Any]) -> Reader:
    """Builds an event's decoder. Strings are read as bytes, since one that is not UTF-8 must stop no reader."""
    types = [collapse_if_tuple(field).replace("string", "bytes") for field in inputs]
    readers = [_WORDS.get("uint" if re.fullmatch(r"uint\d+", kind) else kind) for kind in types]
    if all(readers):
        return partial(_by_word, [(field["name"], read) for field, read in zip(inputs, readers, strict=True)])
    indexed = sum(field["indexed"] for field in inputs)
    # Indexed fields come first and are static, so topics and data decode as two plain tuples.
    return lambda topics, data: _by_name(inputs, (*decode(types[:indexed], topics), *decode(types[indexed:], data)))


def _by_name(inputs: list[Any], decoded: tuple[Any, ...]) -> dict[str, Any]:
    def field(described: Any, value: Any) -> Any:
        if described["type"] == "string":
            return value.decode(errors="replace")
        if described["type"] == "tuple[]":
            return [_by_name(described["components"], item) for item in value]
        return _by_name(described["components"], value) if described["type"] == "tuple" else value

    return {described["name"]: field(described, value) for described, value in zip(inputs, decoded, strict=True)}


# The events that grow with nodes and rounds are read word by word, since eth-abi takes 30 microseconds for an entry.
# tests/contracts/test_events.py holds the offsets to the ABI.


def _numbers(words: bytes) -> list[int]:
    """Decodes each word as a number of up to 64 bits."""
    numbers: list[int] = np.frombuffer(words, ">u8")[3::4].tolist()
    return numbers


def _by_word(fields: list[tuple[str, Any]], topics: bytes, data: bytes) -> dict[str, Any]:
    words = topics + data
    return {name: read(words[32 * place : 32 * place + 32]) for place, (name, read) in enumerate(fields)}


def _opened(topics: bytes, data: bytes) -> dict[str, Any]:
    numbers, seeds = _numbers(data), [data[32 * word : 32 * word + 32] for word in (3, 4, 5)]
    timing = {"deadline": numbers[1], "basis": numbers[2]}
    return {"round": int.from_bytes(topics), **timing, "seeds": seeds, "selected": numbers[8:]}


def _finalised(topics: bytes, data: bytes) -> dict[str, Any]:
    outcome = (*_numbers(data[:128]), *(data[start : start + 32] for start in range(128, 256, 32)))
    return {"round": int.from_bytes(topics), "outcome": dict(enumerate(outcome)), "entries": data[320:]}


_WORDS = {"uint": int.from_bytes, "bool": any, "bytes32": bytes, "address": lambda word: to_hex(word[12:])}
_PER_NODE: dict[str, Reader] = {"RoundOpened": _opened, "RoundFinalised": _finalised}
