"""A node's part in hiding a round's updates."""

from eth_account.signers.local import LocalAccount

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
    """Encrypts only under a key that the first auditor has signed for this round."""

    def __init__(self, circle: Circle, notebook: Notebook, holder: str) -> None:
        super().__init__(circle, notebook, {Stage.RECEIVE: self._receive})
        self._holder = holder

    def hide(self, values: Array) -> bytes:
        return homomorphic.encrypt(self.asked(Stage.RECEIVE)[SIGNATURE_SIZE:], values)

    def _receive(self, question: bytes) -> bytes:
        signature, public = question[:SIGNATURE_SIZE], question[SIGNATURE_SIZE:]
        if self.circle.statement("sum key", homomorphic.name_of(public)).signer(signature) != self._holder:
            raise Malformed("the first auditor did not sign that key")
        return b""


def hider_for(archive: Archive, outbox: Outbox, key: LocalAccount, node: int, round: int) -> Masker | Encryptor | None:
    if (hiding := archive.agreement.terms.aggregation.hiding) is None:
        return None
    circle, notebook = archive.circle(round), outbox.notebook(node)
    return (
        Masker(circle, notebook, key, node)
        if hiding == "masking"
        else Encryptor(circle, notebook, archive.trail.auditors[0])
    )
