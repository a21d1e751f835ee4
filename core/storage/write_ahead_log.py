"""A write-ahead log of a party's secure aggregation messages, so that a restart never sends different ones."""

import shutil
from collections.abc import Callable
from pathlib import Path

from fedledger.storage.atomic import write_durably


class WriteAheadLog:
    """Named messages, in a folder for each round. Only the latest round's are kept."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, round: int, name: str) -> bytes | None:
        """A message that was written for a round, or None."""
        path = self._folder / str(round) / name
        return path.read_bytes() if path.is_file() else None

    def once(self, round: int, name: str, make: Callable[[], bytes]) -> bytes:
        """Returns a message, which is made and written if it is new. That wipes earlier rounds and their secrets."""
        kept = self.read(round, name)
        if kept is not None:
            return kept
        made = make()
        write_durably(self._folder / str(round) / name, made)
        for earlier in self._rounds():
            if earlier < round:
                shutil.rmtree(self._folder / str(earlier))
        return made

    def has_left(self, round: int) -> bool:
        """Whether a later round has wiped this one's messages."""
        return any(later > round for later in self._rounds())

    def _rounds(self) -> list[int]:
        return [int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()]
