"""The folder that `run` and `deploy` write, and that the aggregator works in."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from fedledger.crypto.seeds import Secrets
from fedledger.errors import BadInput
from fedledger.protocol.document import Document, Hash
from fedledger.storage.atomic import occupied, write_durably
from fedledger.storage.store import MODEL, Store, round_file


class Deployment(Document):
    """Where the federation lives, and the last block that this folder's writer saw."""

    format: Literal[1] = 1
    address: str
    head: Hash


class RunDirectory:
    """The paths and small files of a run's folder. `docs/architecture.md` lists them."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).resolve()
        self.chain = self.path / "chain"
        self.model = self.path / MODEL
        self.exported_model = self.path / "model.json"
        self.report = self.path / "report.html"
        self.private = self.path / "private"
        self.staging = self.private / "staging"
        self.status = self.private / "status.json"
        self._store_url = self.path / "store-url"
        self._deployment = self.path / "deployment.json"
        self._secrets = self.private / "secrets.json"
        self._closed = self.private / "closed-round"
        self._config = self.private / "config-path"

    @property
    def deployed(self) -> bool:
        """Whether the folder's contract is on chain."""
        return self._deployment.is_file()

    @property
    def journal(self) -> Path:
        """The embedded chain's journal, under `run`. It grows with every block."""
        return self.chain / "journal.jsonl"

    @property
    def store_url(self) -> str | None:
        """The store's URL, if it is not in the folder."""
        return self._store_url.read_text("utf-8") if self._store_url.is_file() else None

    @cached_property
    def store(self) -> Store:
        """The store of updates, models and round records."""
        return Store(self.store_url or self.path / "store", self.staging)

    def check_store(self, url: str | None) -> None:
        """Refuses a `--store` that cannot be this folder's."""
        if url is None or url == self.store_url:
            return
        if self.deployed:
            raise BadInput(f"--store: {self.path} keeps its store elsewhere; leave the option out to resume")
        if "://" not in url or next(Store(url).names(), None):
            raise BadInput(f"--store: name a URL at which nothing is stored yet, such as s3://BUCKET/PREFIX, not {url}")

    def keep_store_url(self, url: str | None) -> None:
        """Records that the store lies at `url`, if one is given."""
        if url:
            self.write(self._store_url, url.encode())

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder if it is new, and keeps every other writer out."""
        ours = self.deployed or self.staging.is_dir()
        if not ours and occupied(self.path):
            raise BadInput(f"{self.path} already holds something else; name a new or empty folder")
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.staging.mkdir(exist_ok=True)
        with exclusive(self.private):
            for leftover in self.staging.iterdir():
                leftover.unlink()
            yield

    def deployment(self) -> Deployment:
        """Reads the contract's address and the last head seen."""
        if not self.deployed:
            raise BadInput(f"{self.path} holds no federation; name the folder of a run, or one party's kit")
        return Deployment.decode(self._deployment.read_bytes())

    def remember(self, deployment: Deployment) -> None:
        """Records the contract's address and the last head seen."""
        self.write(self._deployment, deployment.encode())

    def secrets(self) -> Secrets | None:
        """The aggregator's secret seeds, if it has drawn them."""
        return Secrets.decode(self._secrets.read_bytes()) if self._secrets.is_file() else None

    def keep_secrets(self, secrets: Secrets) -> None:
        """Stores the aggregator's secret seeds."""
        self.write(self._secrets, secrets.encode())

    def config_path(self) -> Path | None:
        """The config from which `run` made this folder. Anyone who sends the folder can forge it."""
        return self.path / self._config.read_text("utf-8") if self._config.is_file() else None

    def keep_config_path(self, path: Path) -> None:
        """Records the config from which `run` made this folder."""
        # Relative where the config is inside the folder, so that the folder can move.
        kept = path.relative_to(self.path) if path.is_relative_to(self.path) else path
        self.write(self._config, str(kept).encode())

    def set_aside(self, round: int) -> None:
        """Moves a void round's files out of the store, which holds only what the audit checks."""
        for name in self.store.names(round_file(round, "")):
            self.write(self.path / "overturned" / name.removeprefix("rounds/"), self.store.read(name))
            self.store.remove(name)

    def closed_round(self) -> int:
        """The last round that takes no more updates, or 0."""
        return int(self._closed.read_bytes()) if self._closed.is_file() else 0

    def close_round(self, round: int) -> None:
        """Records that a round takes no more updates."""
        self.write(self._closed, str(round).encode())

    def state(self, round: int) -> Path:
        """The file of what the screens and the server optimiser carry over from a round."""
        return self.private / "state" / f"{round}.safetensors"

    def write(self, path: Path, data: bytes) -> None:
        """Writes a file atomically, and leaves no partial file outside `staging`."""
        write_durably(path, data, self.staging)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Locks a folder against other fedledger processes, or raises if one holds it."""
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise BadInput(f"another fedledger process is using {folder}; stop it first") from None
    try:
        yield
    finally:
        lock.release()
