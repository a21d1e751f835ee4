"""What a party has said in each stage of a round. It is on disk first, so a restart never says anything else."""

import shutil
from collections.abc import Callable
from pathlib import Path

from fedledger.disk import write_durably


class Notebook:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, round: int, name: str) -> bytes | None:
        path = self._folder / str(round) / name
        return path.read_bytes() if path.is_file() else None

    def once(self, round: int, name: str, make: Callable[[], bytes]) -> bytes:
        """A new round's first note wipes those of earlier rounds, and with them their secrets."""
        if (kept := self.read(round, name)) is not None:
            return kept
        write_durably(self._folder / str(round) / name, made := make())
        for earlier in self._folder.iterdir():
            if int(earlier.name) < round:
                shutil.rmtree(earlier)
        return made
