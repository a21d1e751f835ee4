"""A node's part in hiding a round's updates."""

from eth_account.signers.local import LocalAccount

from fedledger.contracts.verified_store import VerifiedStore
from fedledger.crypto.eip712 import SIGNATURE_SIZE
from fedledger.errors import Malformed
from fedledger.node.outbox import Outbox
from fedledger.protocol.layout import Array
from fedledger.protocol.submission import Slot
from fedledger.secure_aggregation import homomorphic
from fedledger.secure_aggregation.graph import SecAggGraph
from fedledger.secure_aggregation.masking_client import SecAggClient
from fedledger.secure_aggregation.stages import Party, SecAggStage
from fedledger.storage.write_ahead_log import WriteAheadLog


class Encryptor(Party):
    """A node's side of a homomorphic sum. It encrypts only under a key that `holder` has signed for this round."""

    opening_stage = SecAggStage.RECEIVE

    def __init__(
        self, graph: SecAggGraph, write_ahead_log: WriteAheadLog, key: LocalAccount, node: int, holder: str
    ) -> None:
        super().__init__(graph, write_ahead_log, key, {SecAggStage.RECEIVE: self._receive})
        self._slot = Slot(graph.domain, graph.round, node)
        self._holder = holder

    def hide(self, values: Array) -> bytes:
        """Encrypts an update that is on the round's grid."""
        public = self.asked(SecAggStage.RECEIVE)[SIGNATURE_SIZE:]
        return homomorphic.encrypt(public, self._holder, self._slot.binding, values)

    def _receive(self, question: bytes) -> bytes:
        signature, public = question[:SIGNATURE_SIZE], question[SIGNATURE_SIZE:]
        if self.graph.statement("sum key", homomorphic.name_of(public)).signer(signature) != self._holder:
            raise Malformed("the first auditor did not sign that key")
        return b""


def secagg_client_for(
    verified_store: VerifiedStore, outbox: Outbox, key: LocalAccount, node: int, round: int
) -> SecAggClient | Encryptor | None:
    """The node's party to a round's secure aggregation, or None if the agreement has none."""
    hiding = verified_store.agreement.terms.aggregation.hiding
    if hiding is None:
        return None
    graph, write_ahead_log = verified_store.graph(round), outbox.write_ahead_log(node)
    if hiding == "masking":
        return SecAggClient(graph, write_ahead_log, key, node)
    return Encryptor(graph, write_ahead_log, key, node, verified_store.ledger.rounds[round - 1].auditors[0])
