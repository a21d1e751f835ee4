"""The channel of `run`, which calls the parties directly. They keep their state on disk, as in a deployment."""

from fedledger.algorithms.algorithm import Project
from fedledger.auditor.decryptor import Decryptor
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.node.outbox import Outbox
from fedledger.node.secure_aggregation import party_for
from fedledger.protocol.channel import DECRYPTOR_ID, Responder
from fedledger.simulation.keyring import Keyring, account
from fedledger.storage.run_directory import RunDirectory


class InProcessChannel:
    """A `Channel` to the nodes and the auditor whose keys a run's folder holds."""

    def __init__(self, project: Project, folder: RunDirectory, verified_store: VerifiedStore) -> None:
        self._project = project
        self._folder = folder
        self._verified_store = verified_store
        self._keys = Keyring.of(folder)

    def ask(self, round: int, step: str, requests: dict[int, bytes]) -> dict[int, bytes]:
        """Has each party respond in turn."""
        return {party: self._party(party, round).respond(step, request) for party, request in requests.items()}

    def _party(self, index: int, round: int) -> Responder:
        private, verified_store = self._folder.private, self._verified_store
        if index == DECRYPTOR_ID:
            return Decryptor(private, verified_store, account(self._keys.auditor), round)
        outbox, key = Outbox.of(private, verified_store), account(self._keys.nodes[index])
        party = party_for(self._project, verified_store, outbox, key, index, self._project.config.data_of(index), round)
        assert party
        return party
