"""The first auditor's part in homomorphic aggregation: it alone holds the secret key, and opens one sum a round."""

from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.answer import Slot, hidden_updates
from fedledger.contracts.archive import Archive
from fedledger.disk import write_durably
from fedledger.errors import Malformed
from fedledger.hiding import homomorphic
from fedledger.hiding.circle import Circle
from fedledger.hiding.stages import Party, Stage
from fedledger.layout import Array
from fedledger.model import pack, unpack
from fedledger.notebook import Notebook


class KeyHolder(Party):
    def __init__(self, folder: Path, archive: Archive, key: LocalAccount, round: int) -> None:
        circle = archive.circle(round)
        stages = {Stage.ADVERTISE: self._advertise, Stage.DECRYPT: self._decrypt}
        super().__init__(circle, Notebook(folder / f"{circle.domain.name}.stages"), stages)
        self._folder = folder
        self._archive = archive
        self._key = key

    @staticmethod
    def replay(
        folder: Path | None, archive: Archive, circle: Circle, hidden: dict[int, bytes]
    ) -> tuple[list[int], Array] | None:
        """The nodes that count and their sum, if `folder` holds the key that a quorum of them encrypted under."""
        for path in sorted(folder.glob("*.sum-key")) if folder else ():
            keys = unpack(path.read_bytes())
            if sum(it.startswith(homomorphic.name_of(keys["public"])) for it in hidden.values()) >= circle.quorum:
                nodes, total = homomorphic.add(keys["public"], hidden, archive.agreement.layout.size)
                circle.require_enough(nodes)
                return nodes, homomorphic.decrypt(keys["secret"], total)
        return None

    def _advertise(self, _: bytes) -> bytes:
        path = self._folder / f"{self.circle.domain.name}-{self._key.address}.sum-key"
        if not path.is_file():
            write_durably(path, homomorphic.new_key())
        public = unpack(path.read_bytes())["public"]
        return self.circle.statement("sum key", homomorphic.name_of(public)).sign(self._key) + public

    def _decrypt(self, question: bytes) -> bytes:
        """It adds the signed ciphertexts itself, since the aggregator could pass one node's off as the sum."""
        circle, sent = self.circle, unpack(question)
        answers = {
            node: self._archive.decode(Slot(circle.domain, circle.round, node), sent[str(node)])
            for node in circle.members
            if str(node) in sent
        }
        if (opened := self.replay(self._folder, self._archive, circle, hidden_updates(answers))) is None:
            raise Malformed("no quorum of the updates is under this auditor's key")
        return pack({"nodes": " ".join(map(str, opened[0])).encode(), "sums": opened[1].tobytes()})
