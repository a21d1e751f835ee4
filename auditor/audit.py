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
from fedledger.auditor.verdict import PRUNED
from fedledger.config import Config
from fedledger.contracts.archive import Archive
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.pruning import Pruned
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Outcome
from fedledger.document import NO_HASH
from fedledger.errors import Failure
from fedledger.exact.aggregate import Aggregate
from fedledger.hiding.grid import Total
from fedledger.hiding.unmasking import Transcript
from fedledger.layout import Weights
from fedledger.record import Evidence, Kernel, Part, Reports, Workings
from fedledger.seeds import Secrets
from fedledger.store import update_file
from fedledger.update import Updates

if TYPE_CHECKING:
    from fedledger.learning.validation import Validation


class Skipped(Exception):
    pass


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Failure(fault)


class Audit:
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
        raise Skipped("needs a member's key")

    @property
    def inner_archive(self) -> Archive:
        """For the files that only the aggregator and auditors may read."""
        if not self.target.reads_updates(self.trail):
            raise Skipped("needs an auditor's key")
        return self.archive

    @cached_property
    def secrets(self) -> Secrets:
        if secrets := self.target.secrets(self.trail):
            return secrets
        raise Skipped("needs an auditor's secrets")

    @property
    def config(self) -> Config:
        if self._config is None:
            raise Skipped("needs the auditor's own copy of the config and task; give --config")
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
        from fedledger.learning.task import Task
        from fedledger.learning.validation import Validation, validation_hash

        task = Task(config)
        require(validation_hash(task) == archive.agreement.validation, "the validation set is not the agreed one")
        return Validation(task, archive.model(0) | archive.frozen)

    @cached_property
    def pruned(self) -> Pruned:
        return Pruned.of(self.trail, self.inner_archive.source)

    def evidence(self, round: int) -> list[Evidence]:
        return self.step.evidence(self.inner_archive.workings(round).measurements)


@dataclass
class Replay:
    """One finalised round."""

    audit: Audit
    round: RoundTrail
    outcome: Outcome
    state: Weights = field(default_factory=dict)
    pruned: bool = False

    @cached_property
    def workings(self) -> Workings:
        return self.audit.inner_archive.workings(self.round.number)

    @cached_property
    def answers(self) -> dict[int, Answer]:
        """Of a pruned round, it checks the updates that are left, once."""
        if self.pruned:
            raise Skipped(PRUNED)
        archive, pruned, round = self.audit.inner_archive, self.audit.pruned, self.round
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
        return self.audit.inner_archive.updates(self.answers)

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
        return self.audit.inner_archive.findings(self.round.number)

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
            raise Skipped("needs the first auditor's sum key")
        return archive.grid(number).total(nodes, sums)

    def view(self, screening: bool) -> RoundView:
        audit, updates = self.audit, self.updates
        secrets, validation = (audit.secrets, audit.validation) if screening else (None, None)
        return audit.step.view(self.round.number, updates, audit.archive, validation, secrets)

    @cached_property
    def aggregate(self) -> Aggregate:
        recipe = self.workings.recipe
        noise = self.audit.secrets.seed("noise", self.round.number) if recipe.kernel is Kernel.NOISY_SUM else b""
        view = self.audit.step.masked(self.view(recipe.kernel is Kernel.CUSTOM), self.findings)
        aggregate, carried = self.audit.step.combined(view, self.attendance, recipe, noise, self.audit.state)
        self.state |= carried
        return aggregate
