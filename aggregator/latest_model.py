"""Keeps the run's `model.safetensors` up to date."""

import math
import time

from fedledger.contracts.verified_store import VerifiedStore
from fedledger.storage.run_directory import RunDirectory

# A file of more bytes than this is written at most once in so many seconds while training goes on.
_LARGE_BYTES, _SECONDS = 2**27, 60


class LatestModelFile:
    """Writes the latest model after each round.

    A very large one, as with LoRA on a frozen base model, can take longer to write than a round takes to train. It is
    then written once a minute, and whenever training ends or halts.
    """

    def __init__(self, verified_store: VerifiedStore, folder: RunDirectory) -> None:
        self._verified_store = verified_store
        self._folder = folder
        self._written: tuple[int, str] | None = None
        self._due = -math.inf

    def update(self, at_once: bool = False) -> None:
        """Writes the file if it is behind, unless that can wait."""
        ledger = self._verified_store.ledger
        self._export()
        latest = ledger.tip, ledger.model_hash(ledger.tip)
        if latest == self._written:
            return
        if not (at_once or ledger.finished or time.monotonic() >= self._due) and self._written_model_stands():
            return
        data = self._verified_store.model_file(ledger.tip)
        self._folder.write(self._folder.model, data)
        self._written = latest
        self._due = time.monotonic() + (_SECONDS if len(data) > _LARGE_BYTES else 0)

    def _export(self) -> None:
        """A table federation's `model.json` is there only while the run is finished."""
        ledger = self._verified_store.ledger
        exported = self._verified_store.exported_model(ledger.tip) if ledger.finished else None
        if exported:
            self._folder.write(self._folder.exported_model, exported)
        else:
            self._folder.exported_model.unlink(missing_ok=True)

    def _written_model_stands(self) -> bool:
        ledger = self._verified_store.ledger
        standing = {0, *(round.number for round in ledger.line)}
        return any(self._written == (round, ledger.model_hash(round)) for round in standing)
