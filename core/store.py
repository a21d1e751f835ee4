"""The store: a federation's updates, models and round records, under fixed names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Protocol

from fsspec import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from fedledger.disk import write_durably
from fedledger.document import sha256
from fedledger.errors import BadInput, Failure, Malformed, Unreachable

AGREEMENT = "agreement.json"
FROZEN = "frozen.safetensors"
PRUNED = "pruned.safetensors"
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
    """A store as a reader sees it: directly, or through the aggregator's server."""

    def read(self, name: str) -> bytes: ...

    def names(self) -> Iterator[str]: ...


def read_hashed(source: Source, name: str, expected: str) -> bytes:
    data = source.read(name)
    if sha256(data) != expected:
        raise Malformed(f"{name} is not the file whose hash was recorded")
    return data


class Store:
    """In a folder, or at any URL that fsspec knows and where a file appears whole or not at all, as on S3."""

    def __init__(self, place: Path | str, staging: Path | None = None) -> None:
        self._place = place
        self._staging = staging
        self._root: Path | str
        try:
            local = isinstance(place, Path)
            self._files, self._root = (
                (LocalFileSystem(), place) if local else url_to_fs(place, use_listings_cache=False)
            )
        except (ImportError, ValueError) as error:
            raise BadInput(
                f"--store: {error}; for S3 run pip install 'fedledger[s3]', and name s3://BUCKET/PREFIX"
            ) from None

    def read(self, name: str) -> bytes:
        with self._reaching(name) as path:
            return bytes(self._files.cat_file(path))

    def open(self, name: str) -> IO[bytes]:
        with self._reaching(name) as path:
            file: IO[bytes] = self._files.open(path, "rb")
            return file

    def holds(self, name: str) -> bool:
        try:
            with self._reaching(name) as path:
                return bool(self._files.info(path)["type"] == "file")
        except NotStored:
            return False

    def names(self, under: str = "") -> Iterator[str]:
        with self._reaching(under) as path:
            return (found.removeprefix(f"{self._root}/") for found in self._files.find(path))

    def write(self, name: str, data: bytes) -> None:
        if isinstance(self._files, LocalFileSystem):
            write_durably(Path(self._root, name), data, self._staging)
        else:
            with self._reaching(None):
                self._files.pipe_file(f"{self._root}/{name}", data)

    def remove(self, name: str) -> None:
        if self.holds(name):
            with self._reaching(name) as path:
                self._files.rm_file(path)

    @contextmanager
    def _reaching(self, name: str | None) -> Iterator[str]:
        """A store that does not answer must never pass for one that has lost a file."""
        try:
            yield f"{self._root}/{name}"
        except Exception as error:
            if name is not None and isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
                raise NotStored(name) from None
            raise Unreachable(f"cannot use the store at {self._place}: {error}") from None
