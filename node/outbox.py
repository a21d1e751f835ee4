"""Each node's latest answer, on disk before anyone hears of it, so that a restart never signs a second one."""

from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.answer import Answer, Slot
from fedledger.disk import write_durably
from fedledger.layout import Layout
from fedledger.update import Update
from fedledger.wire.messages import Domain


class Outbox:
    def __init__(self, folder: Path, domain: Domain, layout: Layout) -> None:
        self._folder = folder / f"{domain.chain_id}-{domain.contract}"
        self._domain = domain
        self._layout = layout

    def kept(self, key: LocalAccount, node: int, round: int) -> Answer | None:
        path = self._path(node, round)
        if not path.is_file():
            return None
        return Answer.decode(self._layout, Slot(self._domain, round, node), path.read_bytes(), key.address)

    def sign(self, key: LocalAccount, node: int, round: int, update: Update | None) -> Answer:
        answer = Answer.sign(self._layout, Slot(self._domain, round, node), update, key)
        path = self._path(node, round)
        write_durably(path, answer.encode())
        for earlier in set(path.parent.iterdir()) - {path}:
            earlier.unlink()
        return answer

    def _path(self, node: int, round: int) -> Path:
        return self._folder / str(node) / f"{round}.update"
