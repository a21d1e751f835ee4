"""A homomorphic sum as the key holder opened and signed it, so that the aggregator need not answer for its values."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from eth_account.signers.local import LocalAccount

from fedledger.crypto.eip712 import Message
from fedledger.errors import Malformed
from fedledger.protocol.layout import Array, Weights
from fedledger.protocol.model_file import pack, unpack
from fedledger.secure_aggregation import homomorphic
from fedledger.secure_aggregation.graph import SecAggGraph

_NAME = "homomorphic|signed-sum"


@dataclass(frozen=True)
class SignedSum:
    """The sum of these nodes' updates. The signature also covers every encrypted update that the holder was given."""

    key_name: bytes
    nodes: list[int]
    sums: Array
    signature: bytes = b""

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Reads what `encode` wrote, or raises `Malformed`."""
        parts = unpack(data)
        try:
            nodes, sums = np.frombuffer(parts["nodes"], "<u4"), np.frombuffer(parts["sums"], "<i4")
            return cls(parts["key"], nodes.tolist(), sums, parts["signature"])
        except (KeyError, ValueError) as error:
            raise Malformed(f"not a signed sum ({error!r})") from None

    @classmethod
    def within(cls, findings: Weights) -> Self:
        """Reads it from a round's findings."""
        if _NAME not in findings:
            raise Malformed("the round has no sum that the first auditor signed")
        return cls.decode(findings[_NAME].tobytes())

    @property
    def findings(self) -> Weights:
        """Itself, as a round's findings store it."""
        return {_NAME: np.frombuffer(self.encode(), np.uint8)}

    def encode(self) -> bytes:
        """Returns it as bytes."""
        return pack(self._parts() | {"signature": self.signature})

    def signed(self, graph: SecAggGraph, hidden: dict[int, bytes], key: LocalAccount) -> Self:
        """Returns it with the key holder's signature."""
        return replace(self, signature=self._statement(graph, hidden).sign(key))

    def check(self, graph: SecAggGraph, hidden: dict[int, bytes], size: int) -> str:
        """Returns the signer, once it is known to be the holder for whom a quorum of nodes encrypted `hidden`."""
        graph.require_enough(self.nodes)
        signer = self._statement(graph, hidden).signer(self.signature) or ""
        label = homomorphic.label_of(signer, self.key_name)
        if len(self.sums) != size or not all(hidden.get(node, b"").startswith(label) for node in self.nodes):
            raise Malformed("the first auditor did not sign that sum of the round's updates")
        return signer

    def _parts(self) -> dict[str, bytes]:
        return {"key": self.key_name, "nodes": np.array(self.nodes, "<u4").tobytes(), "sums": self.sums.tobytes()}

    def _statement(self, graph: SecAggGraph, hidden: dict[int, bytes]) -> Message:
        given = b"".join(node.to_bytes(4) + hashlib.sha256(hidden[node]).digest() for node in sorted(hidden))
        digests = (hashlib.sha256(part).digest() for part in (given, *self._parts().values()))
        return graph.statement("sum", b"".join(digests))
