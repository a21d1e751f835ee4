"""A node's part in hiding a round's updates."""

from eth_account.signers.local import LocalAccount

from fedledger.answer import Slot
from fedledger.contracts.archive import Archive
from fedledger.errors import Malformed
from fedledger.hiding import homomorphic
from fedledger.hiding.circle import Circle
from fedledger.hiding.masker import Masker
from fedledger.hiding.stages import Party, Stage
from fedledger.layout import Array
from fedledger.node.outbox import Outbox
from fedledger.notebook import Notebook
from fedledger.wire.messages import SIGNATURE_SIZE


class Encryptor(Party):
    """A node's side of a homomorphic sum. It encrypts only under a key that `holder` has signed for this round."""

    opening_stage = Stage.RECEIVE

    def __init__(self, circle: Circle, notebook: Notebook, key: LocalAccount, node: int, holder: str) -> None:
        super().__init__(circle, notebook, key, {Stage.RECEIVE: self._receive})
        self._slot = Slot(circle.domain, circle.round, node)
        self._holder = holder

    def hide(self, values: Array) -> bytes:
        """Encrypts an update that is on the round's grid."""
        public = self.asked(Stage.RECEIVE)[SIGNATURE_SIZE:]
        return homomorphic.encrypt(public, self._holder, self._slot.binding, values)

    def _receive(self, question: bytes) -> bytes:
        signature, public = question[:SIGNATURE_SIZE], question[SIGNATURE_SIZE:]
        if self.circle.statement("sum key", homomorphic.name_of(public)).signer(signature) != self._holder:
            raise Malformed("the first auditor did not sign that key")
        return b""


def hider_for(archive: Archive, outbox: Outbox, key: LocalAccount, node: int, round: int) -> Masker | Encryptor | None:
    """The node's party to a round's secure aggregation, or None if the agreement has none."""
    hiding = archive.agreement.terms.aggregation.hiding
    if hiding is None:
        return None
    circle, notebook = archive.circle(round), outbox.notebook(node)
    if hiding == "masking":
        return Masker(circle, notebook, key, node)
    return Encryptor(circle, notebook, key, node, archive.trail.rounds[round - 1].auditors[0])
