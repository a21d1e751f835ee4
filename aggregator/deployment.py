"""Founds a federation: the agreement, the starting model, the aggregator's folder and the contract."""

import logging
from collections.abc import Sequence

from eth_account.signers.local import LocalAccount

from fedledger.aggregator.defence import Defence
from fedledger.contracts.abi_types import Hashes
from fedledger.contracts.connection import Connection
from fedledger.contracts.federation import Federation
from fedledger.crypto.seeds import Secrets
from fedledger.errors import BadInput
from fedledger.privacy.accounting import CentralDpMechanism
from fedledger.privacy.notices import privacy_notices
from fedledger.protocol.agreement import Agreement, Policy
from fedledger.protocol.document import sha256
from fedledger.protocol.layout import parameters_of
from fedledger.protocol.model_file import encode_weights, model_hash
from fedledger.protocol.versions import PROTOCOL
from fedledger.secure_aggregation import homomorphic
from fedledger.storage import store
from fedledger.storage.run_directory import Deployment, RunDirectory
from fedledger.training import state_dict
from fedledger.training.evaluation import Evaluator
from fedledger.training.fingerprint import validation_fingerprint
from fedledger.training.suitability import (
    require_fitting_data,
    require_fitting_loss,
    require_screenable,
    require_trainable,
)
from fedledger.training.task import Task
from fedledger.training.validation import Validation
from fedledger.user_code.loading import code_hash

log = logging.getLogger(__name__)


class FederationDeployer:
    """Making one checks the config and the task, and writes nothing."""

    def __init__(self, task: Task, auditors_close_windows: bool = False) -> None:
        config = self._config = task.config
        terms, defence = config.terms, Defence.of(config.terms, config.path.parent)
        layout, weights, frozen = state_dict.split(model := state_dict.starting_model(task))
        require_trainable(task, model)
        require_fitting_data(task, weights | frozen)
        validated = defence.uses_validation and task.has("validation_dataset")
        if validated:
            require_screenable(task, model)
        require_fitting_loss(task, weights | frozen, validated)
        defence.require_suited(layout, Validation(task, weights | frozen) if validated else None)
        if terms.aggregation.hiding == "homomorphic":
            homomorphic.library()
        # A fault found after the deployment could not be mended, since the agreement hashes the code.
        Evaluator(task, frozen).metrics(weights)
        task.require_unedited()
        self._files = {store.round_file(0, store.MODEL): (first := encode_weights(weights))}
        if frozen:
            self._files[store.FROZEN] = encode_weights(frozen)
        fingerprint = validation_fingerprint(task)
        self.agreement = Agreement(
            protocol=PROTOCOL,
            terms=terms,
            code=code_hash(config.code_files),
            validation=fingerprint.hash,
            validation_grid=fingerprint.grid,
            layout=layout,
            first_model_file=sha256(first),
            frozen_file=sha256(self._files[store.FROZEN]) if frozen else None,
            policy=Policy(),
            mechanism=CentralDpMechanism.for_terms(terms, parameters_of(layout, weights)),
            kernel=defence.kernel(terms),
            auditors_close_windows=auditors_close_windows,
        )
        for notice in privacy_notices(task, self.agreement.mechanism):
            log.warning("%s", notice)
        self._files[store.AGREEMENT] = self.agreement.encode()
        self._hashes = Hashes(
            agreement=sha256(self._files[store.AGREEMENT]),
            config=config.terms.hash,
            code=self.agreement.code,
            validation=self.agreement.validation,
            first_model=model_hash(layout, weights),
        )

    def deploy(
        self,
        connection: Connection,
        folder: RunDirectory,
        owner: LocalAccount,
        aggregator: str,
        auditors: Sequence[str],
        secrets: Secrets | None = None,
    ) -> Federation:
        """Without `secrets` the aggregator draws its own, which the owner then never sees."""
        if folder.deployed or folder.store.holds(store.round_file(1, store.RECORD)):
            raise BadInput(f"{folder.path} already holds a federation; name a new folder")
        for name, data in self._files.items():
            folder.store.write(name, data)
        if secrets:
            folder.keep_secrets(secrets)
        federation = Federation.deploy(connection, owner, self.agreement, self._hashes, aggregator, auditors)
        folder.remember(Deployment(address=federation.address, head=connection.head()))
        return federation
