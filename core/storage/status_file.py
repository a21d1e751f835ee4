"""The status that a running party keeps on disk, so that `fedledger status` need not read the whole trail."""

import logging
import time
from pathlib import Path

from fedledger.errors import Malformed
from fedledger.protocol.document import Document
from fedledger.reporting.status import FederationStatus
from fedledger.storage.atomic import write_durably

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
_MISSED_BEATS = 5


class SavedStatus(Document):
    """A status, and the `version` of the chain that it shows: a number that changes whenever the contract does."""

    version: int
    status: FederationStatus


class StatusFile:
    """The saved status, and beside it a file that its keeper touches to show that it runs."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._heartbeat = path.with_suffix(".heartbeat")

    def read(self) -> SavedStatus | None:
        """The saved status, or None if there is none that can be used."""
        try:
            return SavedStatus.decode(self._path.read_bytes())
        except (OSError, Malformed) as error:
            log.debug("no saved status: %s", error)
            return None

    def write(self, saved: SavedStatus) -> None:
        """Replaces the saved status."""
        write_durably(self._path, saved.encode())

    @property
    def is_kept(self) -> bool:
        """Whether a process is keeping the status current."""
        try:
            return abs(time.time() - self._heartbeat.stat().st_mtime) < _MISSED_BEATS * HEARTBEAT_SECONDS
        except OSError:
            return False

    def beat(self) -> None:
        """Shows that the keeper runs."""
        self._heartbeat.parent.mkdir(mode=0o700, exist_ok=True)
        self._heartbeat.touch(0o600)

    def stop_beating(self) -> None:
        """Shows that the keeper has stopped."""
        self._heartbeat.unlink(missing_ok=True)
