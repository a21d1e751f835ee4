"""Finds a federation's status by the quickest way that gives a current one.

Loading the chain's libraries alone takes most of a second. So a saved status is used while its party runs, or while the
chain has not changed since, and only otherwise is the trail read.
"""

import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedledger.errors import Unreachable
from fedledger.reporting.status import FederationStatus, RunPhase, SiteState, SiteStatus
from fedledger.scripts.options import password, target
from fedledger.storage.invitations import Invitations
from fedledger.storage.kit import Kit, KitRole
from fedledger.storage.status_file import SavedStatus, StatusFile

if TYPE_CHECKING:
    from fedledger.auditor.status import StatusReader

log = logging.getLogger(__name__)

_CHAIN_SECONDS = 5


class StatusSource:
    """The status of whatever a command's RUN and options name."""

    def __init__(self, run: str, address: str | None, key: Path | None, folder: Path | None) -> None:
        self._run = run
        self._options = address, key, folder
        self._reader: StatusReader | None = None

    def read(self) -> FederationStatus:
        """The status now."""
        if "://" in self._run:
            from fedledger.auditor.status import StatusReader

            self._reader = self._reader or StatusReader(target(self._run, *self._options))
            return self._reader.read()
        kit = Kit(self._run)
        return self._of_kit(kit) if kit.exists else self._of_folder()

    def _of_kit(self, kit: Kit) -> FederationStatus:
        if kit.contract is None:
            return _enrolling(kit)
        file = StatusFile(kit.status)
        saved = file.read()
        if saved and file.is_kept:
            return saved.status
        try:
            if saved is None or saved.version != _changes(kit):
                saved = self._read_for(kit, saved)
                _save(file, saved)
        except Unreachable as error:
            if saved is None:
                raise
            return _warned(saved.status, f"this may be out of date: {error}")
        if file.is_kept:
            return saved.status
        return _unless_finished(saved.status, "this kit is not running; `fedledger start` resumes it")

    def _read_for(self, kit: Kit, earlier: SavedStatus | None) -> SavedStatus:
        from fedledger.auditor.locator import FederationLocator
        from fedledger.auditor.status import StatusReader
        from fedledger.config.schema import Config
        from fedledger.crypto.kit_keys import unlock_key

        if self._reader is None:
            # Most of the status is public, so it is not worth asking for a password.
            unlockable = kit.password.is_file() or os.environ.get("FEDLEDGER_PASSWORD")
            named = FederationLocator.of_kit(kit, unlock_key(kit, password) if unlockable else None)
            self._reader = StatusReader(named, [site.name for site in Config.load(kit.config).terms.sites])
        status = self._reader.read()
        if earlier and not status.metrics:
            status = status.model_copy(update=earlier.status.model_dump(include={"metrics", "metrics_round"}))
        return SavedStatus(version=-1 if status.warning else self._reader.ledger.changes, status=status)

    def _of_folder(self) -> FederationStatus:
        from fedledger.storage.run_directory import RunDirectory

        folder = RunDirectory(self._run)
        file = StatusFile(folder.status)
        saved = file.read()
        if saved and file.is_kept:
            return saved.status
        if saved and not folder.journal.is_file():
            return _warned(saved.status, "the aggregator is not running, and this is the last that it saw")
        journal = folder.journal.stat() if folder.journal.is_file() else None
        if saved is None or journal is None or saved.version != journal.st_size:
            from fedledger.auditor.status import StatusReader

            named = target(self._run, None, None)
            status = StatusReader(named, clock=lambda: folder.journal.stat().st_mtime).read()
            # A folder that has never had a status, such as one of an earlier release, is left as it is.
            if saved and journal:
                _save(file, SavedStatus(version=journal.st_size, status=status))
        else:
            status = saved.status
        if file.is_kept:
            return status
        return _unless_finished(status, "no process is running in this folder; `fedledger run` resumes it")


def _enrolling(kit: Kit) -> FederationStatus:
    """The status before there is a contract. Only the owner knows who has enrolled."""
    invitations = Invitations(kit)
    absent = [party for party in invitations.all() if not invitations.address(party)]
    sites = [
        SiteStatus(
            index=party.index, name=party.name, state=SiteState.NOT_ENROLLED if party in absent else SiteState.ENROLLED
        )
        for party in invitations.all()
        if party.role is KitRole.SITE
    ]
    officials = " and ".join(party.label for party in absent if party.role is not KitRole.SITE)
    if not kit.keystore.is_file():
        waiting_for = "this kit has not been started; run `fedledger start`"
    elif officials:
        waiting_for = f"{officials} must enrol"
    else:
        waiting_for = "the owner must deploy the federation, or add this site by an amendment; the party's log has more"
    return FederationStatus(as_of=datetime.now(UTC), phase=RunPhase.ENROLLING, waiting_for=waiting_for, sites=sites)


def _changes(kit: Kit) -> int:
    """The contract's own count of its changes, by one request that needs none of the chain's libraries."""
    import httpx
    from eth_hash.auto import keccak

    from fedledger.transport.addresses import http_client

    call = {"to": kit.contract, "data": "0x" + keccak(b"changes()")[:4].hex()}
    request = {"jsonrpc": "2.0", "id": 0, "method": "eth_call", "params": [call, "latest"]}
    try:
        with http_client(kit.chain_url, _CHAIN_SECONDS) as client:
            return int(client.post(kit.chain_url, json=request).json()["result"], 16)
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        raise Unreachable(f"the chain does not answer ({type(error).__name__})") from None


def _save(file: StatusFile, saved: SavedStatus) -> None:
    try:
        file.write(saved)
    except OSError as error:
        log.debug("the status was not saved: %s", error)


def _warned(status: FederationStatus, warning: str) -> FederationStatus:
    return status.model_copy(update={"warning": warning})


def _unless_finished(status: FederationStatus, warning: str) -> FederationStatus:
    return status if status.phase is RunPhase.FINISHED else _warned(status, warning)
