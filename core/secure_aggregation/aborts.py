"""Signed evidence that a skipped round's sum was not opened."""

from typing import Self

import numpy as np

from fedledger.protocol.channel import DECRYPTOR_ID
from fedledger.protocol.document import Document, Hex, from_hex
from fedledger.protocol.layout import Weights
from fedledger.secure_aggregation.graph import SecAggGraph
from fedledger.secure_aggregation.stages import SecAggStage

_NAME = "hiding|aborts"


class Aborts(Document):
    """Each party's signed statement that it has not helped to open the round's sum, and never will."""

    signatures: dict[int, Hex] = {}

    @classmethod
    def within(cls, findings: Weights) -> Self:
        """Reads them from a round's findings. A round of protocol 1 has none."""
        return cls.decode(findings[_NAME].tobytes()) if _NAME in findings else cls()

    @property
    def findings(self) -> Weights:
        """Themselves, as a round's findings store them."""
        return {_NAME: np.frombuffer(self.encode(), np.uint8)}

    def rule_out_unmasking(self, graph: SecAggGraph) -> bool:
        """Whether a masked sum stayed closed, even if every node that did not sign gave up all that it held.

        A sum needs the seeds of a quorum. A node that signed kept its seed, unless a threshold of its neighbours
        gave up their shares of it.
        """
        others = self._nodes_that_did_not_sign(graph)
        exposed = [
            node for node in graph.members if node in others or len(graph.neighbours(node) & others) >= graph.threshold
        ]
        return len(exposed) < graph.quorum

    def rule_out_decryption(self, graph: SecAggGraph, holder: str) -> bool:
        """Whether an encrypted sum stayed closed: the key's holder signed, or too few nodes can have encrypted."""
        signature = from_hex(self.signatures.get(DECRYPTOR_ID, "0x"))
        if graph.statement(SecAggStage.ABORT, b"").signer(signature) == holder:
            return True
        return len(self._nodes_that_did_not_sign(graph)) < graph.quorum

    def _nodes_that_did_not_sign(self, graph: SecAggGraph) -> set[int]:
        return {
            node
            for node in graph.members
            if not graph.signed(node, SecAggStage.ABORT, b"", from_hex(self.signatures.get(node, "0x")))
        }
