"""The first auditor's part in homomorphic aggregation: it makes a key for each round, and opens one sum with it."""

import logging
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.answer import Slot, hidden_updates
from fedledger.contracts.archive import Archive
from fedledger.disk import write_durably
from fedledger.errors import BadInput, Malformed
from fedledger.hiding import homomorphic
from fedledger.hiding.circle import Circle
from fedledger.hiding.signed_sum import SignedSum
from fedledger.hiding.stages import REFUSAL, Party, Stage
from fedledger.layout import Array
from fedledger.model import unpack
from fedledger.notebook import Notebook
from fedledger.wire.messages import SIGNATURE_SIZE

log = logging.getLogger(__name__)

KEYS_FOLDER = "sum-keys"


class KeyHolder(Party):
    """The party that holds one round's secret key, which it keeps under `folder` for later replays."""

    opening_stage = Stage.DECRYPT

    def __init__(self, folder: Path, archive: Archive, key: LocalAccount, round: int) -> None:
        circle = archive.circle(round)
        stages = {Stage.ADVERTISE: self._advertise, Stage.DECRYPT: self._decrypt}
        super().__init__(circle, Notebook(folder / f"{circle.domain.name}.stages"), key, stages)
        self._folder = folder
        self._archive = archive

    @staticmethod
    def replay(
        folder: Path | None, archive: Archive, circle: Circle, hidden: dict[int, bytes]
    ) -> tuple[list[int], Array] | None:
        """The nodes and the sum that the aggregator had to use, which are those that the holder signed.

        A round of protocol 1 has no signed sum, so it is opened again, or is None if `folder` lacks its key.
        """
        size = archive.agreement.layout.size
        if archive.agreement.protocol == 1:
            return _reopen_protocol_1(folder, circle, hidden, size) if folder else None
        signed = SignedSum.within(archive.findings(circle.round))
        signed.check(circle, hidden, size)
        return signed.nodes, signed.sums

    def _advertise(self, _: bytes) -> bytes:
        keys = homomorphic.new_key()
        public = unpack(keys)["public"]
        name = homomorphic.name_of(public)
        write_durably(key_file(self._folder, name), keys)
        return self.circle.statement("sum key", name).sign(self.key) + public

    def _decrypt(self, question: bytes) -> bytes:
        """Adds the signed ciphertexts itself, since the aggregator could pass one node's off as the sum."""
        circle, sent = self.circle, unpack(question)
        advertised = self.notebook.read(circle.round, Stage.ADVERTISE)
        if advertised is None:
            raise Malformed("this auditor has made no key for the round")
        answers = {
            node: self._archive.decode(Slot(circle.domain, circle.round, node), sent[str(node)])
            for node in circle.members
            if str(node) in sent
        }
        hidden, name = hidden_updates(answers), homomorphic.name_of(advertised[SIGNATURE_SIZE:])
        size = self._archive.agreement.layout.size
        try:
            opened = open_sum(self._folder, name, self.key.address, circle, hidden, size)
            circle.require_enough(opened.nodes)
        except (Malformed, FileNotFoundError) as error:
            # This refusal is final. Each further try would tell whether one more crafted ciphertext passes.
            log.warning("round %d: not opening the sum: %s", circle.round, error)
            return REFUSAL
        return opened.signed(circle, hidden, self.key).encode()


def key_file(folder: Path, name: bytes) -> Path:
    """Where an auditor keeps the key pair of that name."""
    return folder / KEYS_FOLDER / f"{name.hex()}.sum-key"


def open_sum(folder: Path, name: bytes, holder: str, circle: Circle, hidden: dict[int, bytes], size: int) -> SignedSum:
    """Opens a round's sum with the key of that name, and leaves it unsigned."""
    path = key_file(folder, name)
    keys = unpack(path.read_bytes())
    if "secret" not in keys or homomorphic.name_of(keys.get("public", b"")) != name:
        raise Malformed(f"{path} is not the key of that name")
    bindings = {node: Slot(circle.domain, circle.round, node).binding for node in hidden}
    nodes, sums = homomorphic.open_sum(keys["secret"], homomorphic.label_of(holder, name), hidden, bindings, size)
    return SignedSum(name, nodes, sums)


def _reopen_protocol_1(
    folder: Path, circle: Circle, hidden: dict[int, bytes], size: int
) -> tuple[list[int], Array] | None:
    for path in sorted(folder.glob("*.sum-key")):
        try:
            keys = unpack(path.read_bytes())
            name = homomorphic.name_of(keys["public"])
            if sum(payload.startswith(name) for payload in hidden.values()) < circle.quorum:
                continue
            nodes, sums = homomorphic.open_sum_of_protocol_1(keys["secret"], name, hidden, size)
        except (Malformed, KeyError, BadInput) as error:
            log.warning("cannot use %s: %s", path, error)
            continue
        circle.require_enough(nodes)
        return nodes, sums
    return None
