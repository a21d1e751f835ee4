"""The round loop. It keeps nothing that it cannot read again from the chain and its folder."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from eth_account.signers.local import LocalAccount

from fedledger import store
from fedledger.aggregator import space
from fedledger.aggregator.absence_log import AbsenceLog
from fedledger.aggregator.accusing import report_conflicts, reveal_streaks, withhold_pay
from fedledger.aggregator.board import Board
from fedledger.aggregator.defence import Defence
from fedledger.aggregator.halting import GaveUp, public_reason_for
from fedledger.aggregator.hiding import Ask, Hiding
from fedledger.aggregator.inbox import Inbox
from fedledger.aggregator.reasons import Reasons
from fedledger.aggregator.round_builder import RoundBuilder
from fedledger.aggregator.step import Step
from fedledger.aggregator.tensorboard import Scalars
from fedledger.contracts import selection
from fedledger.contracts.archive import Archive
from fedledger.contracts.federation import Reverted
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.membership import undo_void_rounds
from fedledger.contracts.signed_state import HANDED_OVER, sign_state
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Place, Status
from fedledger.document import NO_HASH
from fedledger.errors import BadInput, Failure, Stalled, Unreachable
from fedledger.folder import Deployment, Folder
from fedledger.improvement import DIVERGED_FROM, diverged, in_words
from fedledger.learning.evaluation import Evaluator
from fedledger.learning.fingerprint import is_agreed_validation
from fedledger.learning.task import Task
from fedledger.learning.validation import Validation
from fedledger.notebook import Notebook
from fedledger.progress import Progress
from fedledger.protocol import PROTOCOL, require_current
from fedledger.seeds import RoundSeeds, Secrets
from fedledger.wire.patience import Poller

log = logging.getLogger(__name__)

# After this many rounds in a row that change nothing, the aggregator stops and says why.
MAX_SKIPPED = 3
_OVERTAKEN = (
    "AuditorsSignedOff",
    "CannotCommit",
    "EntriesDifferFromCommitments",
    "NotBonded",
    "OfficialsNotAccepted",
    "OnlyAggregator",
    "StillWaiting",
    "VoidScoresRemain",
    "WrongPhase",
)


class Aggregator:
    """Opens each round, combines its updates and records the result on chain."""

    scalars: Scalars | None = None
    # An experiment expects absences and wrecked models, so it logs none and stops for none.
    in_experiment = False

    def __init__(self, task: Task, trail: Trail, folder: Folder, key: LocalAccount) -> None:
        if not trail.finished:
            require_current(trail.federation.protocol, "going on with it")
        trail.require_aggregator(key.address)
        self.task = task
        self.trail = trail
        self.archive = Archive(trail, folder.store)
        self.inbox = Inbox(self.archive, folder, key)
        agreement = self.archive.agreement
        agreement.require(task.config)
        self.board = Board(agreement.terms.deadline_seconds)
        if not is_agreed_validation(task, agreement):
            raise BadInput("validation_dataset() does not give the agreed validation set; restore its data")
        if not trail.rounds and folder.secrets() is None:
            folder.keep_secrets(Secrets.generate())
        if (secrets := folder.secrets()) is None:
            raise BadInput(f"{folder.private} has lost secrets.json; restore it from a backup")
        self._secrets = secrets
        self.folder = folder
        self._key = key
        self.step = Step(agreement, Defence.of(agreement.terms, task.config.path.parent))
        self.reasons = Reasons(trail, self.archive)
        self.absences = AbsenceLog(self.archive, self.reasons)
        used = self.step.defence.uses_validation and agreement.validation != NO_HASH
        validation = Validation(task, self.archive.model(0) | self.archive.frozen) if used else None
        self._builder = RoundBuilder(self.archive, folder, key, Evaluator(task, self.archive.frozen), validation)

    def post_bond(self) -> None:
        if not self.trail.bonded and not self.trail.finished:
            self.trail.federation.send(self._key, "postBond", value=self.trail.federation.terms.bond)
            self.trail.refresh()

    def seeds(self, round: RoundTrail) -> RoundSeeds:
        """The secret seeds of a round that has been opened."""
        return self._secrets.of_round(round.number, self.trail.appointment_at(round.basis))

    def signed_state(self, round: int) -> bytes:
        """What a round carried into the next, for an auditor whose replay starts there."""
        if not self.folder.state(round).is_file():
            raise store.NotStored(f"the state after round {round}")
        return sign_state(self.trail, self._key, HANDED_OVER, round, self._builder.state_after(round))

    def run(self, gather: Callable[[RoundTrail], None], progress: Progress, ask: Ask | None = None) -> None:
        """`gather` returns once every selected node's answer is in the inbox, or its deadline has passed.

        `ask` carries the stages of hiding, if the parties do not fetch them from the board.
        """
        trail, unchanged, resumed_after = self.trail, 0, self.trail.tip
        if trail.federation.protocol < PROTOCOL and trail.finished:
            # Its files are still served to members and auditors.
            return
        require_current(trail.federation.protocol, "going on with it")
        if not trail.rounds:
            space.announce(self.archive.agreement, self.archive.frozen, self.folder)
        if trail.halted and trail.open_round:
            # Only a new round clears the reason by itself, and the nodes must answer this one.
            self._announce_halt("")
        hiding = Hiding(self.archive, Notebook(self.folder.private / "stages"), ask or self.board.ask)
        while True:
            trail.refresh()
            if trail.aggregator != self._key.address:
                raise Failure(f"the owner has made {trail.aggregator} the aggregator; hand this folder over to it")
            self._wrap_up()
            progress("Training", trail.trained_rounds, trail.extended_to or self.archive.agreement.terms.rounds)
            if trail.finished:
                return
            if not trail.bonded:
                lost = trail.bonds.get(trail.aggregator) is Place.POOL
                cause = "the bond is lost for a faulty round" if lost else "the bond has been withdrawn"
                raise GaveUp(f"{cause}; starting again posts a new one")
            if unchanged >= MAX_SKIPPED:
                self._halt(
                    f"the last {unchanged} rounds did not change the model, for they had no quorum or no usable "
                    "update; mend the nodes' causes, then start again to resume",
                    self.absences.summary(after=trail.tip - unchanged),
                )
            self._require_no_divergence(resumed_after)
            seen = trail.block
            try:
                round = trail.open_round or self._open()
                if round:
                    hiding.prepare(round)
                    if not self.inbox.closed(round):
                        gather(round)
                    self.inbox.close(round)
                    # Closing drops any answer that differs from its commitment on chain; the deadline then applies.
                    self.await_answers(round)
                    seen = trail.block
                    if round is trail.open_round:
                        unchanged = 0 if self._finalise(round, hiding) else unchanged + 1
            except Reverted as refusal:
                # A late commitment, an overturn or a reorganisation came between reading the chain and writing to it.
                trail.refresh()
                if refusal.error not in _OVERTAKEN:
                    raise
                if trail.block == seen and trail.federation.read("changes") > trail.changes:
                    raise Unreachable("the contract has changed in a block that is not confirmed yet") from None
                if trail.block == seen:
                    raise

    def await_answers(self, round: RoundTrail) -> None:
        """The contract takes a round with answers missing only after its deadline."""
        trail, poller = self.trail, Poller(longest=5.0)
        while round is trail.open_round:
            answered = len(self.inbox.answers(round))
            if answered == len(round.selected) or trail.federation.connection.reached(self._key, round.deadline):
                break
            poller.wait((answered, trail.changes))
            trail.refresh()
        trail.refresh()

    @contextmanager
    def announcing_failure(self) -> Iterator[None]:
        """Puts a reason on chain for any error that ends the block and is no passing outage."""
        try:
            yield
        except (Stalled, Unreachable):
            raise
        except Exception as error:
            try:
                self.trail.refresh()
                if self.trail.aggregator == self._key.address and not self.trail.finished:
                    self._announce_halt(public_reason_for(error))
            except (Failure, OSError) as refusal:
                log.warning("the nodes could not be told that the aggregator has stopped: %s", refusal)
            raise

    def _require_no_divergence(self, resumed_after: int) -> None:
        """Halts if the last few rounds since this start all left a wrecked model, unless privacy noise may have."""
        archive, line = self.archive, self.trail.line
        last = [round.number for round in line[-MAX_SKIPPED:] if round.number > resumed_after]
        if len(last) < MAX_SKIPPED or self.in_experiment or archive.agreement.terms.privacy:
            return
        start = archive.record(line[0].number).starting_metrics
        if all(diverged(start, archive.record(number).metrics) for number in last):
            self._halt(
                f"training has diverged: for {MAX_SKIPPED} rounds the test loss has been over {DIVERGED_FROM} times "
                "that of the starting model. Check the units of each site's data, or lower the learning rate in a new "
                "run; starting this one again gives it as many rounds more",
                [in_words(start, archive.record(last[-1]).metrics), *self.absences.summary(after=last[0] - 1)],
            )

    def _halt(self, reason: str, details: Sequence[str] = ()) -> NoReturn:
        """Stops, and puts the reason on chain for the nodes and the queries. The details are for the operator alone."""
        self._announce_halt(reason)
        raise Stalled("\n  ".join([reason, *details]))

    def _announce_halt(self, reason: str) -> None:
        if self.trail.halted != reason:
            self.trail.federation.send(self._key, "halt", reason)
            self.trail.refresh()

    def _open(self) -> RoundTrail | None:
        trail, terms = self.trail, self.archive.agreement.terms
        number, basis = len(trail.rounds) + 1, trail.block
        active = sum(node.status is Status.ACTIVE for node in trail.nodes)
        quorum = selection.quorum(trail, terms, basis)
        if active < quorum:
            self._halt(f"only {active} nodes are active, too few for a quorum; admit more, then start again")
        if selection.budget_is_spent(trail, terms, number, basis):
            log.warning("the privacy budget is spent after round %d", number - 1)
            trail.federation.send(self._key, "finish")
            return None
        awaited = selection.awaited(trail)
        if awaited:
            raise Unreachable(awaited)
        seeds = self._new_seeds(number, basis)
        selected = selection.draw(trail, terms, number, basis, seeds)
        if len(selected) < quorum:
            raise Unreachable("too few nodes for a quorum have accepted the new officials with --accept-auditors")
        trail.federation.open_round(self._key, number, basis, seeds.hashes(PROTOCOL), selected)
        trail.refresh()
        return trail.open_round

    def _new_seeds(self, number: int, basis: int) -> RoundSeeds:
        """The seeds of the round that is about to be opened. In a deployment, new officials bring new secrets."""
        appointment = self.trail.appointment_at(basis)
        if selection.is_public(self.trail):
            secrets = self._secrets.with_tenure(appointment, bytes(self._key.key))
            if secrets != self._secrets:
                self.folder.keep_secrets(secrets)
                self._secrets = secrets
        return self._secrets.of_round(number, appointment)

    def _finalise(self, round: RoundTrail, hiding: Hiding) -> bool:
        """Computes and records a round. Returns whether it changed the model."""
        answers = self.inbox.close(round)
        on_chain = dict(round.commitments)
        prepared = self._builder.prepared(self.step, round, on_chain, answers, self.seeds(round), hiding)
        relayed = {node: answers[node].signature for node in answers.keys() - on_chain.keys()}
        self.trail.federation.finalise(self._key, prepared.outcome, prepared.entries, relayed, prepared.evidence)
        if self.archive.agreement.mechanism and not self.in_experiment:
            abstained = {node for node, answer in answers.items() if not (answer.update or answer.shelved)}
            self.absences.unpublished(round.number, abstained)
        return prepared.outcome.model_hash != self.trail.model_hash(round.parent)

    def _wrap_up(self) -> None:
        """What follows a finalised round. All of it can be done twice, since a crash may have cut it short."""
        trail, folder = self.trail, self.folder
        for round in trail.rounds[trail.tip :]:
            if round.void:
                folder.set_aside(round.number)
        if trail.line:
            self.inbox.discard_unused(trail.line[-1])
        undo_void_rounds(trail, self._key)
        if trail.federation.terms.penalties:
            report_conflicts(trail, self._key, self.inbox.conflicts)
            if self.archive.agreement.mechanism and trail.tip:
                reveal_streaks(self.archive, self._key, self.step)
                withhold_pay(self.archive, self._key, self.step)
        folder.write(folder.model, self.archive.model_file(trail.tip))
        if not self.in_experiment:
            self.absences.catch_up()
        if self.scalars:
            self.scalars.write(self.archive)
        folder.remember(Deployment(address=trail.federation.address, head=trail.federation.connection.head()))
