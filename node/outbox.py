"""Each node's latest answer, on disk before anyone hears of it, so that a restart never signs a second one."""

from pathlib import Path
from typing import Self

from eth_account.signers.local import LocalAccount

from fedledger.contracts.verified_store import VerifiedStore
from fedledger.crypto.eip712 import Domain
from fedledger.protocol.abstention import Cause
from fedledger.protocol.layout import Layout
from fedledger.protocol.node_metadata import NodeMetadata
from fedledger.protocol.submission import Content, Slot, Submission
from fedledger.storage.atomic import write_durably
from fedledger.storage.write_ahead_log import WriteAheadLog


class Outbox:
    """The files that nodes keep about their own answers to one federation."""

    def __init__(self, folder: Path, domain: Domain, layout: Layout, hidden: bool = False) -> None:
        self.home = folder.parent
        self._folder = folder / domain.name
        self._hidden = hidden
        self._domain = domain
        self._layout = layout

    @classmethod
    def of(cls, folder: Path, verified_store: VerifiedStore) -> Self:
        """Returns the outbox of a federation, under a node's folder."""
        domain, hidden = verified_store.ledger.federation.domain, verified_store.capabilities.hides_updates
        return cls(folder / "outbox", domain, verified_store.layout, hidden)

    def kept(self, key: LocalAccount, node: int, round: int) -> Submission | None:
        """Returns the submission that a node has signed for a round, if any."""
        path = self.path(node, round)
        if not path.is_file():
            return None
        slot = Slot(self._domain, round, node)
        return Submission.decode(self._layout, slot, path.read_bytes(), key.address, self._hidden)

    def sign(
        self, key: LocalAccount, node: int, round: int, update: Content, notes: NodeMetadata | None = None
    ) -> Submission:
        """Signs a submission and writes it down, in place of the node's earlier ones."""
        submission = Submission.sign(self._layout, Slot(self._domain, round, node), update, key, notes)
        path = self.path(node, round)
        earlier = [other for other in path.parent.iterdir() if other != path] if path.parent.is_dir() else []
        # A file that the store shares must not be written over.
        reusable = earlier and earlier[-1].stat().st_nlink == 1
        write_durably(path, submission.encode(), spent=earlier.pop() if reusable else None)
        for leftover in earlier:
            leftover.unlink(missing_ok=True)
        return submission

    def note_abstention(self, node: int, round: int, cause: Cause) -> None:
        """Keeps the cause at the site. Under privacy or hiding it is kept nowhere else."""
        write_durably(self._folder / f"{node}.causes" / str(round), cause.value.encode())

    def abstentions(self, node: int) -> dict[int, Cause]:
        """The causes that were noted for a node, by round."""
        noted = (self._folder / f"{node}.causes").glob("*")
        return {int(path.name): Cause(path.read_text("ascii")) for path in noted if path.name.isdecimal()}

    def spent(self, node: int) -> int:
        """The turns that a node has paid for under local privacy."""
        path = self._folder / f"{node}.spent"
        return int(path.read_bytes()) if path.is_file() else 0

    def spend(self, node: int, turns: int) -> None:
        """Writes down the turns that a node has paid for."""
        write_durably(self._folder / f"{node}.spent", str(turns).encode())

    def write_ahead_log(self, node: int) -> WriteAheadLog:
        """Returns the log of what a node has said in a round's exchanges."""
        return WriteAheadLog(self._folder / f"{node}.stages")

    def site_folder(self, node: int) -> Path:
        """Returns the folder in which a node's algorithm keeps files of its own."""
        return self._folder / f"{node}.site"

    def path(self, node: int, round: int) -> Path:
        """Returns the file of a node's submission to a round."""
        return self._folder / str(node) / f"{round}.update"
