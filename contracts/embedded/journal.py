"""The journal: one JSON line a block. It is the chain; everything else on disk can be rebuilt from it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from fedledger.errors import Failure, Malformed
from fedledger.protocol.document import Document, Hash, Hex
from fedledger.storage.atomic import write_durably


class Genesis(Document):
    """The journal's first line: the chain's id, its starting time and its funded accounts."""

    format: Literal[1] = 1
    chain_id: int = Field(gt=0, lt=2**53)
    time: int = Field(gt=0)
    balances: dict[Annotated[str, Field(pattern=r"^0x[0-9a-f]{40}$")], Annotated[int, Field(ge=0)]]


class Block(Document):
    """One line of the journal. `extra_data` is random, so that no sender can choose the block's hash; the blocks of
    protocol version 1 have none."""

    time: int
    transactions: list[Hex]
    hash: Hash
    extra_data: Hash | None = None

    def encode(self) -> bytes:
        """The line as the journal holds it, without its line feed."""
        return self.model_dump_json(exclude_none=True).encode()


Line = TypeVar("Line", Genesis, Block)


class BrokenJournal(Failure):
    """A journal that is damaged or was edited, from `block` on."""

    def __init__(self, block: int, cause: str) -> None:
        super().__init__(f"the chain's journal is damaged or edited at block {block}: {cause}")
        self.block = block


class Journal:
    """Reads and appends to the journal's file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # The last block read, and where its line starts.
        self._mark = 0, 0

    @property
    def exists(self) -> bool:
        """Whether a chain has been started here."""
        return self._path.is_file()

    @property
    def torn(self) -> bool:
        """Whether a crash cut the last line short."""
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() != b"\n"

    def start(self, genesis: Genesis) -> None:
        """Writes a new journal."""
        write_durably(self._path, genesis.encode() + b"\n")

    def genesis(self) -> Genesis:
        """Reads the first line."""
        if not self.exists:
            raise BrokenJournal(0, f"{self._path} is missing")
        with self._path.open("rb") as file:
            return _parse(Genesis, file.readline(), 0)

    def blocks(self, first: int, stop: int | None) -> Iterator[tuple[int, Block]]:
        """Yields each block and its number, from `first` to before `stop`. A torn last line is passed over."""
        number, place = self._mark if self._mark[0] <= first else (0, 0)
        with self._path.open("rb", 2**20) as file:
            file.seek(place)
            while (line := file.readline()).endswith(b"\n") and (stop is None or number < stop):
                if number >= max(first, 1):
                    self._mark = number, place
                    yield number, _parse(Block, line, number)
                number, place = number + 1, place + len(line)

    def drop_torn_line(self) -> None:
        """Removes a last line that has no end. Nobody has heard of its block."""
        with self._path.open("r+b") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def append(self, block: Block) -> None:
        """Adds a block, and returns once it is on disk."""
        try:
            with self._path.open("ab") as file:
                file.write(block.encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            self.drop_torn_line()
            raise


def _parse(kind: type[Line], line: bytes, number: int) -> Line:
    try:
        parsed = kind.decode(line)
    except Malformed as error:
        raise BrokenJournal(number, str(error)) from None
    if parsed.encode() + b"\n" != line:
        raise BrokenJournal(number, "the line is not as the chain writes it")
    return parsed
