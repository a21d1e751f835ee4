"""What the checks work on. Asking for something that the caller does not hold skips the check."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from fedledger.aggregator.defence import Defence
from fedledger.aggregator.round_computation import RoundComputation, RoundSubmissions
from fedledger.aggregator.view import RoundView
from fedledger.auditor.decryptor import Decryptor
from fedledger.auditor.locator import FederationLocator
from fedledger.auditor.verdict import NOT_ACCEPTED, PRUNED
from fedledger.config.schema import Config
from fedledger.contracts import access
from fedledger.contracts.abi_types import Outcome
from fedledger.contracts.indexer import RoundState
from fedledger.contracts.ledger import Ledger
from fedledger.contracts.pruning import Pruned
from fedledger.contracts.signed_state import HANDED_OVER, open_signed_state
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.crypto.seeds import RoundSeeds
from fedledger.errors import Corrupted, Failure, Malformed
from fedledger.kernels.aggregate import Aggregate
from fedledger.protocol.document import NO_HASH, from_hex
from fedledger.protocol.layout import Weights
from fedledger.protocol.round_record import Evidence, Kernel, PrivateRoundRecord, RoundMetadata, UpdateStatus
from fedledger.protocol.submission import Submission, hidden_updates, metadata_of
from fedledger.protocol.update import Updates
from fedledger.protocol.versions import EARLIER_RELEASES, PROTOCOL
from fedledger.secure_aggregation.fixed_point import OpenedSum
from fedledger.secure_aggregation.masking_server import Transcript
from fedledger.storage.store import NotStored, update_file
from fedledger.transport.http_client import AggregatorClient

if TYPE_CHECKING:
    from fedledger.training.validation import Validation


class Skipped(Exception):
    """A check cannot run, for the reason given. That is no fault, and no pass."""


class MissingInput(Skipped):
    """A check cannot run for want of something that the caller could supply."""


class UnattributableFault(Failure):
    """A round must not stand, but the aggregator may not be to blame."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Failure(fault)


class Audit:
    """One federation, as far as the caller may read it."""

    def __init__(
        self,
        target: FederationLocator,
        ledger: Ledger,
        config: Config | None,
        names: set[str] | None = None,
        latest_model: bytes | None = None,
    ) -> None:
        self.target = target
        self.ledger = ledger
        self.names = names
        self.latest_model = latest_model
        self.state: Weights = {}
        self._config = config

    @cached_property
    def verified_store(self) -> VerifiedStore:
        if verified_store := self.target.verified_store(self.ledger):
            return verified_store
        raise MissingInput("needs a member's key")

    def read_again(self, moved: bool) -> None:
        """Forgets the pruning marker, which may have changed, and the aggregator's address if that has."""
        vars(self).pop("pruned", None)
        if moved:
            vars(self).pop("verified_store", None)

    @property
    def private_store(self) -> VerifiedStore:
        """For the files that only the aggregator and auditors may read."""
        if not self.target.reads_updates(self.ledger):
            raise MissingInput("needs an auditor's key")
        return self.verified_store

    @cached_property
    def closed_through(self) -> int:
        """The last round that the caller may not read, since a node of it has not accepted this auditor."""
        key = self.target.key
        return 0 if self.target.folder or key is None else access.closed_through(self.ledger, key.address)

    def require_open(self, round: int) -> VerifiedStore:
        """The archive, for the files of a round that only officials may read."""
        verified_store = self.private_store
        if round <= self.closed_through:
            raise Skipped(NOT_ACCEPTED)
        if not self.target.reads_round(self.ledger, self.ledger.rounds[round - 1]):
            raise Skipped("this auditor was replaced before the later rounds")
        return verified_store

    def seeds(self, round: RoundState) -> RoundSeeds:
        """A round's secret seeds, once they are known to be those whose hashes are on chain."""
        source, protocol = self.require_open(round.number).source, self.ledger.federation.protocol
        if isinstance(source, AggregatorClient):
            try:
                seeds = source.seeds(round.number)
            except Malformed as error:
                raise Corrupted(str(error)) from None
            except NotStored:
                if protocol == PROTOCOL:
                    raise
                raise MissingInput("needs the aggregator's folder, or an aggregator of this release") from None
        else:
            assert self.target.folder
            secrets = self.target.folder.secrets()
            if secrets is None:
                raise MissingInput("needs an auditor's secrets")
            seeds = secrets.of_round(round.number, self.ledger.appointment_at(round.basis))
        if seeds.hashes(protocol) != round.seeds:
            raise Corrupted("the seeds are not those whose hashes are on chain")
        return seeds

    def state_after(self, round: int) -> Weights:
        """What the last round that was judged carried into the next. If the caller may not read it, the aggregator
        vouches for it."""
        source = self.verified_store.source
        if not 0 < round <= self.closed_through or not isinstance(source, AggregatorClient):
            return self.state
        name = f"the state after round {round}"
        signed_for, state = open_signed_state(self.ledger, source.signed_state(round), HANDED_OVER, name)
        if signed_for != round:
            raise Corrupted(f"{name} is that of round {signed_for}")
        return state

    def require_own_screens(self) -> None:
        """Skips a check that rests on screens of another protocol version. Only that version's release has them."""
        protocol = self.ledger.federation.protocol
        if protocol != PROTOCOL and self.step.defence.screens:
            raise Skipped(f"needs the screens of protocol version {protocol}; {EARLIER_RELEASES[protocol]} runs them")

    @property
    def config(self) -> Config:
        if self._config is None:
            raise MissingInput("needs the auditor's own copy of the config and task; give --config")
        return self._config

    @cached_property
    def step(self) -> RoundComputation:
        agreement = self.verified_store.agreement
        return RoundComputation(
            agreement, Defence.of(agreement.terms, self._config.path.parent if self._config else None)
        )

    @cached_property
    def validation(self) -> "Validation | None":
        """What the agreed defence was given."""
        if self.step.defence.runs_users_code:
            self.verified_store.agreement.require(self.config)
        return self.any_validation if self.step.defence.uses_validation else None

    @cached_property
    def any_validation(self) -> "Validation | None":
        """torch is loaded here or not at all."""
        verified_store = self.verified_store
        if verified_store.agreement.validation == NO_HASH:
            return None
        config = self.config
        from fedledger.training.fingerprint import is_agreed_validation
        from fedledger.training.task import Task
        from fedledger.training.validation import Validation

        task = Task(config)
        require(is_agreed_validation(task, verified_store.agreement), "the validation set is not the agreed one")
        return Validation(task, verified_store.model(0) | verified_store.frozen)

    @cached_property
    def pruned(self) -> Pruned:
        verified_store = self.private_store
        if self.ledger.line and not any(self.target.reads_round(self.ledger, round) for round in self.ledger.line):
            raise Skipped(NOT_ACCEPTED)
        return Pruned.of(self.ledger, verified_store.source)

    def evidence(self, round: int) -> list[Evidence]:
        """The evidence that follows from a round's recorded scores."""
        verified_store = self.require_open(round)
        self.require_own_screens()
        return self.step.evidence(verified_store.private_record(round).measurements)


@dataclass
class Replay:
    """One finalised round, as the checks work on it. `state` gathers what it carries into the next."""

    audit: Audit
    round: RoundState
    outcome: Outcome
    state: Weights = field(default_factory=dict)
    pruned: bool = False

    @cached_property
    def private_record(self) -> PrivateRoundRecord:
        return self.verified_store.private_record(self.round.number)

    @cached_property
    def verified_store(self) -> VerifiedStore:
        return self.audit.require_open(self.round.number)

    @cached_property
    def seeds(self) -> RoundSeeds:
        return self.audit.seeds(self.round)

    @cached_property
    def earlier_state(self) -> Weights:
        return self.audit.state_after(self.round.parent)

    @cached_property
    def submissions(self) -> dict[int, Submission]:
        """Of a pruned round, it checks the updates that are left, once."""
        if self.pruned:
            raise Skipped(PRUNED)
        verified_store, pruned, round = self.verified_store, self.audit.pruned, self.round
        if round.number > pruned.through:
            return verified_store.submissions(round.number)
        for entry in round.entries:
            present = update_file(round.number, entry.node) in (self.audit.names or ())
            if entry.part is not UpdateStatus.MISSING and (
                present or not pruned.removes(verified_store.ledger, round.number, entry.node)
            ):
                verified_store.submission(round.number, entry.node)
        self.state, self.pruned = pruned.state, True
        raise Skipped(PRUNED)

    @cached_property
    def updates(self) -> Updates:
        return self.verified_store.updates(self.submissions)

    @cached_property
    def round_submissions(self) -> RoundSubmissions:
        round, hidden_senders = self.round, frozenset(hidden_updates(self.submissions))
        return RoundSubmissions(
            len(round.selected),
            round.commitments,
            frozenset(self.submissions),
            hidden_senders,
            self.total,
            metadata_of(self.submissions),
        )

    @cached_property
    def reports(self) -> RoundMetadata:
        return self.audit.step.reports(self.round_submissions, self.round.entries)

    @cached_property
    def findings(self) -> Weights:
        return self.verified_store.findings(self.round.number)

    @cached_property
    def total(self) -> OpenedSum | None:
        """The sum of a round's hidden updates, opened again."""
        verified_store, number, target = self.audit.verified_store, self.round.number, self.audit.target
        hiding = verified_store.agreement.terms.aggregation.hiding
        if hiding is None or self.outcome.kernel is Kernel.SKIPPED:
            return None
        graph, hidden = verified_store.graph(number), hidden_updates(self.submissions)
        if hiding == "masking":
            nodes, sums = Transcript.within(self.findings).unmask(graph, hidden, verified_store.agreement.layout.size)
        elif opened := Decryptor.replay(target.holder_folder, verified_store, graph, hidden):
            nodes, sums = opened
        else:
            raise MissingInput("needs the first auditor's sum key")
        return verified_store.grid(number).total(nodes, sums)

    def view(self, screening: bool) -> RoundView:
        audit, updates = self.audit, self.updates
        seeds, validation = (self.seeds, audit.validation) if screening else (None, None)
        return audit.step.view(self.round.number, updates, audit.verified_store, validation, seeds)

    @cached_property
    def aggregate(self) -> Aggregate:
        recipe = self.private_record.recipe
        noise = from_hex(self.seeds.noise) if recipe.kernel is Kernel.NOISY_SUM else b""
        view = self.audit.step.masked(self.view(recipe.kernel is Kernel.CUSTOM), self.findings)
        aggregate, carried = self.audit.step.combined(view, self.round_submissions, recipe, noise, self.earlier_state)
        self.state |= carried
        return aggregate
