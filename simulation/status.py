"""Keeps the status of a run on one machine, for `fedledger status`."""

from contextlib import AbstractContextManager

from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.status import StatusKeeper, StatusReader
from fedledger.contracts.federation import Federation
from fedledger.contracts.ledger import Ledger
from fedledger.storage.run_directory import RunDirectory
from fedledger.storage.status_file import StatusFile


def keeping_status(folder: RunDirectory, federation: Federation) -> AbstractContextManager[None]:
    """Keeps the folder's status current until the block ends. The journal's size tells readers whether it still is."""
    reader = StatusReader(
        FederationLocator(address=federation.address, folder=folder),
        connect=lambda: Ledger(Federation(federation.connection, federation.address)),
    )
    return StatusKeeper(reader, StatusFile(folder.status), lambda: folder.journal.stat().st_size).running()
