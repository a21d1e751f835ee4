"""Carries the stages of hiding to the parties that `run` hosts. They keep their state on disk, as in a deployment."""

from fedledger.auditor.decryptor import Decryptor
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.node.outbox import Outbox
from fedledger.node.secure_aggregation import secagg_client_for
from fedledger.secure_aggregation.stages import DECRYPTOR_ID, Party, SecAggStage
from fedledger.simulation.keyring import Keyring, account
from fedledger.storage.run_directory import RunDirectory


class InProcessChannel:
    def __init__(self, folder: RunDirectory, verified_store: VerifiedStore) -> None:
        self._folder = folder
        self._verified_store = verified_store
        self._keys = Keyring.of(folder)

    def ask(self, round: int, stage: SecAggStage, questions: dict[int, bytes]) -> dict[int, bytes]:
        return {party: self._party(party, round).respond(stage, question) for party, question in questions.items()}

    def _party(self, index: int, round: int) -> Party:
        private, verified_store = self._folder.private, self._verified_store
        if index == DECRYPTOR_ID:
            return Decryptor(private, verified_store, account(self._keys.auditor), round)
        secagg_client = secagg_client_for(
            verified_store, Outbox.of(private, verified_store), account(self._keys.nodes[index]), index, round
        )
        assert secagg_client
        return secagg_client
