"""The client of one deployed Federation contract."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, Self

from eth_abi import decode, encode
from eth_account.signers.local import LocalAccount
from eth_typing import ChecksumAddress
from eth_utils.abi import function_abi_to_4byte_selector, get_abi_input_types, get_abi_output_types
from eth_utils.address import to_checksum_address
from web3.exceptions import ContractLogicError
from web3.types import TxParams, TxReceipt, Wei

from fedledger.agreement import Agreement, Policy
from fedledger.answer import Answer
from fedledger.contracts import values
from fedledger.contracts.connection import Connection
from fedledger.contracts.values import Ballot, ChainTerms, Hashes, Member, Outcome, as_struct
from fedledger.document import from_hex
from fedledger.errors import BadInput, Failure
from fedledger.record import Entry, Evidence
from fedledger.wire.messages import Domain

_PAGE = 100


class Reverted(Failure):
    def __init__(self, function: str, error: str, arguments: Sequence[object]) -> None:
        super().__init__(f"the contract refused {function}: {error}({', '.join(map(str, arguments))})")
        self.error = error


@cache
def artifact() -> dict[str, Any]:
    compiled: dict[str, Any] = json.loads(files(__package__).joinpath("artifacts/Federation.json").read_bytes())
    return compiled


@cache
def abi(kind: str) -> dict[str, Any]:
    return {item.get("name", kind): item for item in artifact()["abi"] if item["type"] == kind}


class Federation:
    def __init__(self, connection: Connection, address: str) -> None:
        self.connection = connection
        self.address = to_checksum_address(address)
        if not connection.web3.eth.get_code(self.address):
            raise BadInput(f"this chain has no contract at {self.address}; use the address that deploy printed")

    @classmethod
    def deploy(
        cls,
        connection: Connection,
        owner: LocalAccount,
        agreement: Agreement,
        hashes: Hashes,
        aggregator: str,
        auditors: Sequence[str],
    ) -> Self:
        arguments = (as_struct(hashes), ChainTerms.of(agreement), as_struct(agreement.policy), aggregator, auditors)
        code = from_hex(artifact()["bytecode"]) + encode(
            get_abi_input_types(abi("constructor")["constructor"]), arguments
        )
        with _reverts("deploy"):
            receipt = connection.send(owner, {"data": code, "value": Wei(values.wei(agreement.terms.money.rewards))})
        return cls(connection, str(receipt["contractAddress"]))

    @cached_property
    def domain(self) -> Domain:
        return Domain(self.connection.chain_id, self.address)

    @cached_property
    def terms(self) -> ChainTerms:
        return ChainTerms(*self.read("terms"))

    @cached_property
    def owner(self) -> str:
        return to_checksum_address(self.read("owner"))

    def policy(self) -> Policy:
        return Policy(**dict(zip(Policy.model_fields, self.read("policy"), strict=True)))

    def members(self, first: int, count: int) -> list[Member]:
        pages = (self.read("members", first + done, min(_PAGE, count - done)) for done in range(0, count, _PAGE))
        return [Member(*member) for page in pages for member in page]

    def admit(self, owner: LocalAccount, addresses: Sequence[ChecksumAddress], staked: bool = False) -> None:
        for first in range(0, len(addresses), _PAGE):
            page = addresses[first : first + _PAGE]
            gas = 100_000 * (len(page) + 1) if staked else None
            self.send(owner, "admit", page, staked, value=staked * len(page) * self.terms.stake, gas=gas)

    # The round's three transactions state their gas, since an estimate would run each of them twice.

    def open_round(self, key: LocalAccount, round: int, basis: int, seeds: Sequence[str], selected: list[int]) -> None:
        gas = 150_000 + 2_000 * len(selected)
        self.send(key, "openRound", round, basis, [from_hex(seed) for seed in seeds], selected, gas=gas)

    def seal(self, key: LocalAccount, round: int, answers: Sequence[Answer]) -> None:
        batch = [values.signed_commitment(answer) for answer in answers]
        self.send(key, "seal", round, batch, gas=150_000 + 16_000 * len(batch))

    def finalise(self, key: LocalAccount, outcome: Outcome, entries: list[Entry], evidence: list[Evidence]) -> None:
        gas = None if evidence else 250_000 + 15_000 * len(entries)
        structs = [values.evidence_struct(item) for item in evidence]
        self.send(key, "finalise", as_struct(outcome), [as_struct(entry) for entry in entries], structs, gas=gas)

    def vote(self, key: LocalAccount, node: int, round: int, ballot: Ballot) -> None:
        self.send(key, "vote", node, round, values.ordinal(ballot))

    def read(self, function: str, *arguments: Any) -> Any:
        with _reverts(function):
            output = self.connection.web3.eth.call(self._call(function, arguments))
        results = decode(get_abi_output_types(abi("function")[function]), output)
        return results[0] if len(results) == 1 else results

    def send(
        self, key: LocalAccount, function: str, *arguments: Any, value: int = 0, gas: int | None = None
    ) -> TxReceipt:
        transaction = self._call(function, arguments) | {"value": Wei(value)}
        with _reverts(function):
            return self.connection.send(key, transaction | {"gas": gas} if gas else transaction)

    def _call(self, function: str, arguments: Sequence[Any]) -> TxParams:
        # eth-abi directly: web3's contract objects take longer to encode a round than the chain to run it.
        described = abi("function")[function]
        data = function_abi_to_4byte_selector(described) + encode(get_abi_input_types(described), arguments)
        return {"to": self.address, "data": data}


@contextmanager
def _reverts(function: str) -> Iterator[None]:
    try:
        yield
    except ContractLogicError as revert:
        data = from_hex(revert.data) if isinstance(revert.data, str) and revert.data.startswith("0x") else b""
        for name, error in abi("error").items():
            if function_abi_to_4byte_selector(error) == data[:4]:
                raise Reverted(function, name, decode(get_abi_input_types(error), data[4:])) from None
        raise Reverted(function, "Reverted", [revert.message]) from None
