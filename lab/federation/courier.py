"""Carries the stages of hiding to the parties that `run` hosts. They keep their state on disk, as in a deployment."""

from fedledger.auditor.holding import KeyHolder
from fedledger.contracts.archive import Archive
from fedledger.folder import Folder
from fedledger.hiding.stages import HOLDER, Party, Stage
from fedledger.lab.federation.keyring import Keyring, account
from fedledger.node.hiding import hider_for
from fedledger.node.outbox import Outbox


class Courier:
    def __init__(self, folder: Folder, archive: Archive) -> None:
        self._folder = folder
        self._archive = archive
        self._keys = Keyring.of(folder)

    def ask(self, round: int, stage: Stage, questions: dict[int, bytes]) -> dict[int, bytes]:
        return {party: self._party(party, round).respond(stage, question) for party, question in questions.items()}

    def _party(self, index: int, round: int) -> Party:
        private, archive = self._folder.private, self._archive
        if index == HOLDER:
            return KeyHolder(private, archive, account(self._keys.auditor), round)
        hider = hider_for(archive, Outbox.of(private, archive), account(self._keys.nodes[index]), index, round)
        assert hider
        return hider
