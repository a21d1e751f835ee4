"""The store: a federation's updates, models and round records, under fixed names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from fedledger.disk import write_durably
from fedledger.document import sha256
from fedledger.errors import Failure, Malformed

AGREEMENT = "agreement.json"
FROZEN = "frozen.safetensors"
MODEL = "model.safetensors"
AGGREGATE = "aggregate.safetensors"
RECORD = "record.json"
WORKINGS = "workings.json"
FINDINGS = "findings.safetensors"


def round_file(round: int, name: str) -> str:
    """Round 0 holds the starting model."""
    return f"rounds/{round:05}/{name}"


def update_file(round: int, node: int) -> str:
    return round_file(round, f"updates/{node}.update")


class NotStored(Failure):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is missing from the store")


class Source(Protocol):
    """A store as a reader sees it: a folder, or the aggregator's server."""

    def read(self, name: str) -> bytes: ...

    def names(self) -> Iterator[str]: ...


def read_hashed(source: Source, name: str, expected: str) -> bytes:
    data = source.read(name)
    if sha256(data) != expected:
        raise Malformed(f"{name} is not the file whose hash was recorded")
    return data


class Store:
    def __init__(self, folder: Path, staging: Path | None = None) -> None:
        self.folder = folder
        self._staging = staging

    def read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise NotStored(name) from None

    def holds(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def names(self) -> Iterator[str]:
        return (path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())

    def write(self, name: str, data: bytes) -> str:
        write_durably(self.folder / name, data, self._staging)
        return sha256(data)

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
