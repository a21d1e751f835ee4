"""Each node's latest answer, on disk before anyone hears of it, so that a restart never signs a second one."""

from pathlib import Path
from typing import Self

from eth_account.signers.local import LocalAccount

from fedledger.answer import Answer, Slot
from fedledger.contracts.archive import Archive
from fedledger.disk import write_durably
from fedledger.layout import Layout
from fedledger.notebook import Notebook
from fedledger.notes import Notes
from fedledger.update import Update
from fedledger.wire.messages import Domain


class Outbox:
    def __init__(self, folder: Path, domain: Domain, layout: Layout, hiding: bool = False) -> None:
        self._folder = folder / domain.name
        self._hiding = hiding
        self._domain = domain
        self._layout = layout

    @classmethod
    def of(cls, folder: Path, archive: Archive) -> Self:
        hiding = archive.agreement.terms.aggregation.hiding is not None
        return cls(folder / "outbox", archive.trail.federation.domain, archive.agreement.layout, hiding)

    def kept(self, key: LocalAccount, node: int, round: int) -> Answer | None:
        path = self._path(node, round)
        if not path.is_file():
            return None
        slot = Slot(self._domain, round, node)
        return Answer.decode(self._layout, slot, path.read_bytes(), key.address, self._hiding)

    def sign(
        self, key: LocalAccount, node: int, round: int, update: Update | bytes | None, notes: Notes | None = None
    ) -> Answer:
        answer = Answer.sign(self._layout, Slot(self._domain, round, node), update, key, notes)
        path = self._path(node, round)
        earlier = [it for it in path.parent.iterdir() if it != path] if path.parent.is_dir() else []
        write_durably(path, answer.encode(), spent=earlier.pop() if earlier else None)
        for leftover in earlier:
            leftover.unlink(missing_ok=True)
        return answer

    def spent(self, node: int) -> int:
        """The turns that a node has paid for under local privacy."""
        path = self._folder / f"{node}.spent"
        return int(path.read_bytes()) if path.is_file() else 0

    def spend(self, node: int, turns: int) -> None:
        write_durably(self._folder / f"{node}.spent", str(turns).encode())

    def notebook(self, node: int) -> Notebook:
        return Notebook(self._folder / f"{node}.stages")

    def _path(self, node: int, round: int) -> Path:
        return self._folder / str(node) / f"{round}.update"
