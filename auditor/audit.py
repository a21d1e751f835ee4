"""What the checks work on. Asking for something that the caller does not hold skips the check."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from fedledger.aggregator.defence import Defence
from fedledger.aggregator.step import Attendance, Step
from fedledger.aggregator.view import RoundView
from fedledger.answer import Answer, hidden_updates, notes_of
from fedledger.auditor.holding import KeyHolder
from fedledger.auditor.target import Target
from fedledger.auditor.verdict import NOT_ACCEPTED, PRUNED
from fedledger.config import Config
from fedledger.contracts import access
from fedledger.contracts.archive import Archive
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.pruning import Pruned
from fedledger.contracts.signed_state import HANDED_OVER, open_signed_state
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Outcome
from fedledger.document import NO_HASH, from_hex
from fedledger.errors import Corrupted, Failure, Malformed
from fedledger.exact.aggregate import Aggregate
from fedledger.hiding.grid import Total
from fedledger.hiding.unmasking import Transcript
from fedledger.layout import Weights
from fedledger.protocol import EARLIER_RELEASES, PROTOCOL
from fedledger.record import Evidence, Kernel, Part, Reports, Workings
from fedledger.seeds import RoundSeeds
from fedledger.store import NotStored, update_file
from fedledger.update import Updates
from fedledger.wire.client import AggregatorClient

if TYPE_CHECKING:
    from fedledger.learning.validation import Validation


class Skipped(Exception):
    """A check cannot run, for the reason given. That is no fault, and no pass."""


class Lacking(Skipped):
    """A check cannot run for want of something that the caller could supply."""


class Blameless(Failure):
    """A round must not stand, but the aggregator may not be to blame."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Failure(fault)


class Audit:
    """One federation, as far as the caller may read it."""

    def __init__(
        self,
        target: Target,
        trail: Trail,
        config: Config | None,
        names: set[str] | None = None,
        latest_model: bytes | None = None,
    ) -> None:
        self.target = target
        self.trail = trail
        self.names = names
        self.latest_model = latest_model
        self.state: Weights = {}
        self._config = config

    @cached_property
    def archive(self) -> Archive:
        if archive := self.target.archive(self.trail):
            return archive
        raise Lacking("needs a member's key")

    def read_again(self, moved: bool) -> None:
        """Forgets the pruning marker, which may have changed, and the aggregator's address if that has."""
        vars(self).pop("pruned", None)
        if moved:
            vars(self).pop("archive", None)

    @property
    def inner_archive(self) -> Archive:
        """For the files that only the aggregator and auditors may read."""
        if not self.target.reads_updates(self.trail):
            raise Lacking("needs an auditor's key")
        return self.archive

    @cached_property
    def closed_through(self) -> int:
        """The last round that the caller may not read, since a node of it has not accepted this auditor."""
        key = self.target.key
        return 0 if self.target.folder or key is None else access.closed_through(self.trail, key.address)

    def require_open(self, round: int) -> Archive:
        """The archive, for the files of a round that only officials may read."""
        archive = self.inner_archive
        if round <= self.closed_through:
            raise Skipped(NOT_ACCEPTED)
        if not self.target.reads_round(self.trail, self.trail.rounds[round - 1]):
            raise Skipped("this auditor was replaced before the later rounds")
        return archive

    def seeds(self, round: RoundTrail) -> RoundSeeds:
        """A round's secret seeds, once they are known to be those whose hashes are on chain."""
        source, protocol = self.require_open(round.number).source, self.trail.federation.protocol
        if isinstance(source, AggregatorClient):
            try:
                seeds = source.seeds(round.number)
            except Malformed as error:
                raise Corrupted(str(error)) from None
            except NotStored:
                if protocol == PROTOCOL:
                    raise
                raise Lacking("needs the aggregator's folder, or an aggregator of this release") from None
        else:
            assert self.target.folder
            secrets = self.target.folder.secrets()
            if secrets is None:
                raise Lacking("needs an auditor's secrets")
            seeds = secrets.of_round(round.number, self.trail.appointment_at(round.basis))
        if seeds.hashes(protocol) != round.seeds:
            raise Corrupted("the seeds are not those whose hashes are on chain")
        return seeds

    def state_after(self, round: int) -> Weights:
        """What the last round that was judged carried into the next. If the caller may not read it, the aggregator
        vouches for it."""
        source = self.archive.source
        if not 0 < round <= self.closed_through or not isinstance(source, AggregatorClient):
            return self.state
        name = f"the state after round {round}"
        signed_for, state = open_signed_state(self.trail, source.signed_state(round), HANDED_OVER, name)
        if signed_for != round:
            raise Corrupted(f"{name} is that of round {signed_for}")
        return state

    def require_own_screens(self) -> None:
        """Skips a check that rests on screens of another protocol version. Only that version's release has them."""
        protocol = self.trail.federation.protocol
        if protocol != PROTOCOL and self.step.defence.screens:
            raise Skipped(f"needs the screens of protocol version {protocol}; {EARLIER_RELEASES[protocol]} runs them")

    @property
    def config(self) -> Config:
        if self._config is None:
            raise Lacking("needs the auditor's own copy of the config and task; give --config")
        return self._config

    @cached_property
    def step(self) -> Step:
        agreement = self.archive.agreement
        return Step(agreement, Defence.of(agreement.terms, self._config.path.parent if self._config else None))

    @cached_property
    def validation(self) -> "Validation | None":
        """What the agreed defence was given."""
        if self.step.defence.runs_users_code:
            self.archive.agreement.require(self.config)
        return self.any_validation if self.step.defence.uses_validation else None

    @cached_property
    def any_validation(self) -> "Validation | None":
        """torch is loaded here or not at all."""
        archive = self.archive
        if archive.agreement.validation == NO_HASH:
            return None
        config = self.config
        from fedledger.learning.fingerprint import is_agreed_validation
        from fedledger.learning.task import Task
        from fedledger.learning.validation import Validation

        task = Task(config)
        require(is_agreed_validation(task, archive.agreement), "the validation set is not the agreed one")
        return Validation(task, archive.model(0) | archive.frozen)

    @cached_property
    def pruned(self) -> Pruned:
        archive = self.inner_archive
        if self.trail.line and not any(self.target.reads_round(self.trail, round) for round in self.trail.line):
            raise Skipped(NOT_ACCEPTED)
        return Pruned.of(self.trail, archive.source)

    def evidence(self, round: int) -> list[Evidence]:
        """The evidence that follows from a round's recorded scores."""
        archive = self.require_open(round)
        self.require_own_screens()
        return self.step.evidence(archive.workings(round).measurements)


@dataclass
class Replay:
    """One finalised round, as the checks work on it. `state` gathers what it carries into the next."""

    audit: Audit
    round: RoundTrail
    outcome: Outcome
    state: Weights = field(default_factory=dict)
    pruned: bool = False

    @cached_property
    def workings(self) -> Workings:
        return self.archive.workings(self.round.number)

    @cached_property
    def archive(self) -> Archive:
        return self.audit.require_open(self.round.number)

    @cached_property
    def seeds(self) -> RoundSeeds:
        return self.audit.seeds(self.round)

    @cached_property
    def earlier_state(self) -> Weights:
        return self.audit.state_after(self.round.parent)

    @cached_property
    def answers(self) -> dict[int, Answer]:
        """Of a pruned round, it checks the updates that are left, once."""
        if self.pruned:
            raise Skipped(PRUNED)
        archive, pruned, round = self.archive, self.audit.pruned, self.round
        if round.number > pruned.through:
            return archive.answers(round.number)
        for entry in round.entries:
            present = update_file(round.number, entry.node) in (self.audit.names or ())
            if entry.part is not Part.MISSING and (
                present or not pruned.removes(archive.trail, round.number, entry.node)
            ):
                archive.answer(round.number, entry.node)
        self.state, self.pruned = pruned.state, True
        raise Skipped(PRUNED)

    @cached_property
    def updates(self) -> Updates:
        return self.archive.updates(self.answers)

    @cached_property
    def attendance(self) -> Attendance:
        round, concealed = self.round, frozenset(hidden_updates(self.answers))
        return Attendance(
            len(round.selected),
            round.commitments,
            frozenset(self.answers),
            concealed,
            self.total,
            notes_of(self.answers),
        )

    @cached_property
    def reports(self) -> Reports:
        return self.audit.step.reports(self.attendance, self.round.entries)

    @cached_property
    def findings(self) -> Weights:
        return self.archive.findings(self.round.number)

    @cached_property
    def total(self) -> Total | None:
        """The sum of a round's hidden updates, opened again."""
        archive, number, target = self.audit.archive, self.round.number, self.audit.target
        hiding = archive.agreement.terms.aggregation.hiding
        if hiding is None or self.outcome.kernel is Kernel.SKIPPED:
            return None
        circle, hidden = archive.circle(number), hidden_updates(self.answers)
        if hiding == "masking":
            nodes, sums = Transcript.within(self.findings).unmask(circle, hidden, archive.agreement.layout.size)
        elif opened := KeyHolder.replay(target.holder_folder, archive, circle, hidden):
            nodes, sums = opened
        else:
            raise Lacking("needs the first auditor's sum key")
        return archive.grid(number).total(nodes, sums)

    def view(self, screening: bool) -> RoundView:
        audit, updates = self.audit, self.updates
        seeds, validation = (self.seeds, audit.validation) if screening else (None, None)
        return audit.step.view(self.round.number, updates, audit.archive, validation, seeds)

    @cached_property
    def aggregate(self) -> Aggregate:
        recipe = self.workings.recipe
        noise = from_hex(self.seeds.noise) if recipe.kernel is Kernel.NOISY_SUM else b""
        view = self.audit.step.masked(self.view(recipe.kernel is Kernel.CUSTOM), self.findings)
        aggregate, carried = self.audit.step.combined(view, self.attendance, recipe, noise, self.earlier_state)
        self.state |= carried
        return aggregate
